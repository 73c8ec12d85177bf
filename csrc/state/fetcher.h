// One rank's side of catching up: it finds the donors in each view, and keeps a download going.
#pragma once

#include "collective/all_reduce.h"
#include "protocol/channel.h"
#include "state/download.h"

namespace zeroband {

class Fetcher {
 public:
  explicit Fetcher(RankContext context) : context_(context) {}

  // `tiling` is null if the view has no place for this island's layout, which is `layout`.
  void on_view(const View& view, std::shared_ptr<const Tiling> tiling, Id layout);
  // `make_blank` gives the state to fetch into, whenever a download begins from nothing.
  void fetch(const Fetch& fetch, const std::function<std::shared_ptr<RunState>()>& make_blank);
  void stop();
  void tick();

  Reception on_header(const LinkKey& from, const FrameHeader& header);
  void on_frame(const LinkKey& from, const Frame& frame);
  void on_break(const LinkKey& link);
  // For another replica in this island, from what this rank has fetched so far.
  std::optional<Donation> pass_on(const Chunk& chunk, Id have);

  [[nodiscard]] bool fetching() const { return download_.has_value(); }
  [[nodiscard]] std::optional<Fetched> progress() const;
  [[nodiscard]] int64_t fruitless_ticks() const {
    return download_ ? download_->fruitless_ticks() : 0;
  }
  [[nodiscard]] int64_t losing_ticks() const { return download_ ? download_->losing_ticks() : 0; }
  [[nodiscard]] double fraction() const { return download_ ? download_->fraction() : 0; }

 private:
  [[nodiscard]] bool is_current() const;
  [[nodiscard]] std::vector<LinkKey> sources_of(const Chunk& chunk) const;

  RankContext context_;
  std::shared_ptr<const Tiling> tiling_;
  Id layout_ = 0;
  std::vector<Participant> donors_;
  Fetch fetch_;
  std::shared_ptr<RunState> into_;
  uint64_t requests_ = 0;
  std::optional<Download> download_;
};

}  // namespace zeroband
