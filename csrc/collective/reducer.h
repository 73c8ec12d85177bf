// Runs one all-reduce at a time over the links of one purpose.
//
// Ranks begin an attempt at different moments. A frame of one that is still to come is paused, and
// a frame of one that is over is skipped.
#pragma once

#include "collective/all_reduce.h"
#include "protocol/channel.h"

namespace zeroband {

class Reducer {
 public:
  Reducer(RankContext context, Purpose purpose) : context_(context), purpose_(purpose) {}

  // Drops any earlier attempt. Only frames of the same `signature` are taken.
  void start(const Start& start, const View& view, std::string_view signature,
             std::shared_ptr<const Reduction> reduction, std::function<void(Summary)> on_complete);
  void drop();
  // No attempt from before this position will begin any more.
  void skip_to(Position position) { across_ = std::max(across_, position); }

  Reception on_header(const LinkKey& from, const FrameHeader& header);
  void on_frame(const LinkKey& from, Frame frame);

  [[nodiscard]] bool running() const { return all_reduce_.has_value(); }
  [[nodiscard]] Id ballot() const { return ballot_; }
  [[nodiscard]] bool uses(const LinkKey& link) const {
    return running() && all_reduce_->uses(link);
  }
  [[nodiscard]] double fraction() const { return running() ? all_reduce_->fraction() : 0; }
  // Those of a ballot that has committed, which must be the one that ran last.
  [[nodiscard]] std::vector<Buffer> results(Id ballot) const { return committed(ballot).results(); }
  [[nodiscard]] std::vector<std::vector<Contribution>> deferred_sums(Id ballot) const {
    return committed(ballot).deferred_sums();
  }

 private:
  [[nodiscard]] const AllReduce& committed(Id ballot) const;

  RankContext context_;
  Purpose purpose_;
  Position across_;
  // An island's ranks get the same directives, so this count orders the frames among them. It also
  // covers a call that the island makes alone, which has no position in the run.
  uint64_t starts_ = 0;
  Id ballot_ = 0;
  std::optional<AllReduce> all_reduce_;
};

}  // namespace zeroband
