// Fetches a run's state, a chunk at a time, from any donors that have it.
//
// Each chunk is at its own version. A request names that version, and the donor answers with the
// committed updates since, or with the chunk itself. So donors keep no record of a download, may
// be at different rounds, and may die. The download is complete when all chunks are at the target.
#pragma once

#include <deque>
#include <vector>

#include "state/run_state.h"
#include "transport/transport.h"

namespace zeroband {

class Download {
 public:
  // The links over which a chunk can be had just now.
  using Sources = std::function<std::vector<LinkKey>(const Chunk&)>;

  // `base` is the version that every chunk starts at. `requests` counts them across downloads, so
  // that a late reply to an earlier one is ignored.
  Download(Transport& transport, BufferPool& pool, std::shared_ptr<const Tiling> tiling,
           RunState& into, Id base, uint64_t& requests, Sources sources);

  void aim(Id target, uint64_t round);
  // Asks again for chunks that were put off, and uses links that have come up.
  void tick();
  // Gives up on the replies that are due over these links.
  void forget(const std::function<bool(const LinkKey&)>& lost);

  Reception on_header(const LinkKey& from, const FrameHeader& header);
  void on_frame(const LinkKey& from, const Frame& frame);

  // Every chunk has arrived once, at some version.
  [[nodiscard]] bool warm() const { return unseen_ == 0; }
  [[nodiscard]] bool complete() const { return off_target_ == 0; }
  [[nodiscard]] double fraction() const;
  // 0 if the chunk has not arrived yet.
  [[nodiscard]] Id version_of(uint32_t chunk_id) const;
  [[nodiscard]] int64_t fruitless_ticks() const { return fruitless_ticks_; }
  [[nodiscard]] const Tiling& tiling() const { return *tiling_; }

 private:
  struct Entry {
    Id version = 0;
    bool seen = false;
    uint64_t request = 0;  // Outstanding if not 0.
    LinkKey source;
    size_t load = 0;
  };

  [[nodiscard]] size_t index_of(const Chunk& chunk) const;
  [[nodiscard]] const Chunk* awaited(const LinkKey& from, const FrameHeader& header) const;
  void enqueue(size_t index);
  void release(Entry& entry);
  void request_more();
  bool request_first(std::deque<size_t>& queue);

  Transport& transport_;
  BufferPool& pool_;
  std::shared_ptr<const Tiling> tiling_;
  RunState& into_;
  uint64_t& requests_;
  Sources sources_;
  std::vector<Entry> entries_;
  Id target_ = 0;
  uint64_t round_ = 0;
  size_t unseen_;
  size_t off_target_;
  std::deque<size_t> stale_;  // Chunks that have arrived, and have fallen behind since.
  std::deque<size_t> fresh_;  // Chunks that have not arrived.
  std::vector<size_t> put_off_;
  std::map<LinkKey, size_t> loads_;
  uint64_t turn_ = 0;
  int64_t fruitless_ticks_ = 0;
};

}  // namespace zeroband
