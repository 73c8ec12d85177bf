// Fetches a run's state, a chunk at a time, from any donors that have it.
//
// Each chunk is at its own version. A request names that version, and the donor answers with the
// committed updates since, or with the chunk itself. So donors keep no record of a download, may
// be at different rounds, and may die. The download is complete when all chunks are at the target.
//
// One rank of the island, the chunk's supplier, fetches it from outside, and its keepers on other
// hosts fetch it from that rank.
#pragma once

#include <deque>
#include <vector>

#include "state/run_state.h"
#include "transport/transport.h"

namespace zeroband {

class Download {
 public:
  // Where chunks come from.
  struct Origins {
    uint32_t rank;  // This one.
    std::function<uint32_t(const Chunk&)> supplier;
    std::function<std::vector<LinkKey>(const Chunk&)> sources;  // The links that are up just now.
  };

  // `base` is the version that every chunk starts at. `requests` counts them across downloads, so
  // that a late reply to an earlier one is ignored.
  Download(Transport& transport, BufferPool& pool, std::shared_ptr<const Tiling> tiling,
           RunState& into, Id base, uint64_t& requests, Origins origins);

  void aim(Id target, uint64_t round);
  // Asks again for chunks that were put off, and uses links that have come up.
  void expect_rounds(CodecId codec, uint32_t per_period);
  void tick();
  // Gives up on the replies that are due over these links.
  void forget(const std::function<bool(const LinkKey&)>& lost);

  Reception on_header(const LinkKey& from, const FrameHeader& header);
  void on_frame(const LinkKey& from, const Frame& frame);

  [[nodiscard]] bool complete() const { return off_target_ == 0; }
  // It still needs chunks from other islands,
  [[nodiscard]] bool remote() const { return remote_off_target_ > 0; }
  // and has not had enough of them since the last round to gain on the run.
  [[nodiscard]] bool lagging() const;
  [[nodiscard]] double fraction() const;
  // 0 if the chunk has not arrived yet.
  [[nodiscard]] Id version_of(uint32_t chunk_id) const;
  [[nodiscard]] int64_t fruitless_ticks() const { return fruitless_ticks_; }
  // For how long the run has been making updates faster than they arrive.
  [[nodiscard]] int64_t losing_ticks() const { return losing_ticks_; }
  [[nodiscard]] const Tiling& tiling() const { return *tiling_; }

 private:
  struct Entry {
    uint32_t supplier = 0;
    Id version = 0;
    bool seen = false;
    uint64_t request = 0;  // Outstanding if not 0.
    LinkKey source;
    size_t load = 0;
  };
  struct Queue {
    std::deque<size_t> chunks;
    // Requests that may be made. It grows only while they succeed, so that a source which has
    // nothing yet is not asked for every chunk at every tick.
    size_t allowance = 0;
  };
  // Each supplier has its own, so that none waits behind another.
  struct Queues {
    Queue stale;  // Chunks that have arrived, and have fallen behind since.
    Queue fresh;  // Chunks that have not arrived.
    uint64_t turn = 0;
  };

  [[nodiscard]] size_t index_of(const Chunk& chunk) const;
  [[nodiscard]] const Chunk* awaited(const LinkKey& from, const FrameHeader& header) const;
  [[nodiscard]] bool is_remote(const Entry& entry) const { return entry.supplier == origins_.rank; }
  Queue& queue_of(const Entry& entry);
  [[nodiscard]] double arriving() const;
  void count_rounds(uint64_t rounds);
  void release(Entry& entry);
  void take(const Chunk& chunk, const Frame& frame);
  void request_more();
  bool request_first(Queue& queue);

  Transport& transport_;
  BufferPool& pool_;
  std::shared_ptr<const Tiling> tiling_;
  RunState& into_;
  uint64_t& requests_;
  Origins origins_;
  std::vector<Entry> entries_;
  std::vector<size_t> kept_;  // Those that this rank fetches.
  Id target_ = 0;
  uint64_t round_ = 0;
  size_t unseen_ = 0;
  size_t off_target_ = 0;
  size_t remote_off_target_ = 0;
  std::map<uint32_t, Queues> queues_;
  std::map<LinkKey, size_t> loads_;
  std::set<LinkKey> donors_;  // The sources in other islands that have been asked.

  // In bytes from other islands.
  double round_bytes_ = 0;  // What a round adds to the download, on average.
  double received_ = 0;     // Since the target last changed, less arriving().
  double deficit_ = 0;      // By how much it has fallen behind since it last gained.
  double urgency_ = 1;      // A factor for its quota, which grows once every chunk has arrived.
  int64_t fruitless_ticks_ = 0;
  int64_t losing_ticks_ = 0;
};

}  // namespace zeroband
