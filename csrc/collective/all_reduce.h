// One rank's part in one attempt at an all-reduce across islands.
//
// The values are cut into chunks. In each island one rank, the holder, sends a chunk's
// contribution to the island that owns the chunk. The owner sums in a fixed order and sends the
// result back: two hops. Two islands both sum every chunk, which gives the same bytes in one hop.
// The holder passes the result on to the other ranks of its island that have the chunk.
// Inputs are only ever read, so an attempt can be dropped at any point.
//
// Where two islands exchange and the reduction can sum in place, the sums are deferred: the other
// island's contributions are kept in place of results, and the caller sums them after the commit.
// That saves a pass over the values.
//
// Encoding and summing are tasks for the executor. Only a window of them is ahead of the links.
// An island also sends only so far ahead of the results, which bounds what an owner must keep
// while it waits for the slowest island.
#pragma once

#include <deque>
#include <vector>

#include "base/task_group.h"
#include "collective/reduction.h"
#include "transport/transport.h"

namespace zeroband {

// What the algorithms of one rank run on.
struct RankContext {
  Transport& transport;
  Executor& executor;
  BufferPool& pool;
  Id island;
  uint32_t rank;
};

struct Attempt {
  Purpose purpose = Purpose::round;
  Position across;  // On frames between islands.
  Position within;  // On frames between this island's ranks.
  Id key = 0;
  std::vector<Participant> participants;  // In the order of summing.
  std::vector<double> shares;
  size_t self = 0;
  uint64_t weight = 0;
};

class AllReduce {
 public:
  // The most that an island is sent for each of its ranks, for chunks that it has yet to sum.
  static constexpr size_t kMaxUnsummedBytes = size_t{128} << 20;

  // on_complete runs once this rank has every result. Others may still need its frames then.
  AllReduce(RankContext context, std::shared_ptr<const Reduction> reduction, Attempt attempt,
            std::function<void(Summary)> on_complete);
  AllReduce(const AllReduce&) = delete;
  AllReduce& operator=(const AllReduce&) = delete;
  ~AllReduce();

  void start();
  [[nodiscard]] bool expects(const LinkKey& from, const FrameHeader& header) const;
  // For frames that it expects. They throw PeerError for one that has no place.
  Buffer buffer_for(const LinkKey& from, const FrameHeader& header);
  void on_frame(const LinkKey& from, Frame frame);

  [[nodiscard]] bool uses(const LinkKey& link) const { return used_.contains(link); }
  [[nodiscard]] double fraction() const;
  // Encoded, by chunk. They are empty if the sums are deferred.
  [[nodiscard]] std::vector<Buffer> results() const;
  // By chunk, what there is to sum, in order. Nothing unless the sums are deferred.
  [[nodiscard]] std::vector<std::vector<Contribution>> deferred_sums() const;

 private:
  // This island's contribution to a chunk.
  enum class Encoding : uint8_t { not_begun, running, done };
  struct Progress {
    std::vector<std::optional<Buffer>> inputs;               // By replica.
    std::vector<std::optional<Contribution>> contributions;  // By participant.
    size_t inputs_missing = 0;
    size_t contributions_missing = 0;
    Encoding encoding = Encoding::not_begun;
    Buffer own;
    Summary summary;
    bool to_send = false;    // `own` is still needed for a frame,
    bool to_sum = false;     // or for a sum that has a place in the window.
    Buffer result;           // Room for it at first, and then cut to its length.
    bool room_lent = false;  // To a contribution whose sum is deferred.
    bool in_window = false;  // Its contribution may go to the owner.
    bool done = false;
  };
  // The contributions that one link is to carry.
  struct Outbound {
    std::deque<size_t> held_back;  // In order, until the results of earlier ones have come.
    size_t unanswered_bytes = 0;   // Of those in the window whose results have not come.
    size_t window_bytes = 0;
    std::deque<size_t> waiting;
    size_t ahead = 0;  // Being encoded, or encoded and not sent.
  };
  struct Source {
    size_t chunk;
    size_t index;  // Of the sending replica or participant.
  };

  [[nodiscard]] bool direct() const { return attempt_.participants.size() <= 2; }
  [[nodiscard]] bool defers_sums() const {
    return attempt_.participants.size() == 2 && reduction_->sums_in_place();
  }
  [[nodiscard]] size_t owner(size_t chunk) const;
  [[nodiscard]] bool sums(size_t chunk) const { return direct() || owner(chunk) == attempt_.self; }
  [[nodiscard]] bool sends(size_t chunk) const {
    return attempt_.participants.size() == 2 || !sums(chunk);
  }
  [[nodiscard]] LinkKey holder_in(size_t chunk, size_t participant) const;
  [[nodiscard]] LinkKey sibling(uint32_t rank) const;
  [[nodiscard]] LinkKey destination(size_t chunk) const;
  [[nodiscard]] Position position_for(const LinkKey& link) const;
  [[nodiscard]] Source locate(const LinkKey& from, const FrameHeader& header) const;
  [[nodiscard]] Frame frame(const LinkKey& to, FrameType type, size_t chunk, Buffer payload) const;

  void prepare(size_t chunk);
  void on_inputs(size_t chunk);
  void divide_windows();
  void widen_window(Outbound& outbound);
  void queue_contribution(size_t chunk);
  void encode_ahead(Outbound& outbound);
  void encode(size_t chunk);
  std::optional<Frame> take_contribution(size_t chunk);
  void queue_sum(size_t chunk);
  void sum_ahead();
  void sum(size_t chunk);
  void send_result(const LinkKey& to, size_t chunk);
  void deliver(size_t chunk, size_t length);
  void count_chunk();

  RankContext context_;
  std::shared_ptr<const Reduction> reduction_;
  Attempt attempt_;
  std::function<void(Summary)> on_complete_;
  std::vector<Progress> progress_;
  size_t missing_;
  std::set<LinkKey> used_;
  std::map<LinkKey, Outbound> outbound_;
  std::deque<size_t> summable_;
  size_t summing_ = 0;
  TaskGroup tasks_;  // Last, so that its tasks end before what they use.
};

}  // namespace zeroband
