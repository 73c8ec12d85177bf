// Fetches a running group's state, a chunk at a time, from any donors that have it.
//
// Each chunk is at its own state. A request names that state, and the donor answers with the
// committed updates since, or with the chunk itself. So donors keep nothing for a download, may
// be at different rounds, and may die. The download is complete when all chunks are at the target.
#pragma once

#include <vector>

#include "net/links.h"
#include "plan/tiling.h"

namespace zeroband {

// Where a download puts what arrives.
class Receptacle {
 public:
  virtual ~Receptacle() = default;
  // Whether a reply of this type and length makes sense for the chunk.
  [[nodiscard]] virtual bool fits(const Chunk& chunk, FrameType type, size_t length) const = 0;
  virtual void store(const Chunk& chunk, const Buffer& state) = 0;
  // `from_base`: nothing has been stored for the chunk, so the updates apply to the old state.
  virtual void advance(const Chunk& chunk, const Buffer& updates, bool from_base) = 0;
};

class Download {
 public:
  // The links over which a chunk can be had just now.
  using Sources = std::function<std::vector<LinkKey>(const Chunk&)>;

  Download(Links& links, BufferPool& pool, std::shared_ptr<const Tiling> tiling,
           Receptacle& receptacle, uint64_t base, Sources sources);

  void aim(uint64_t target, uint64_t round);
  // Asks again for chunks that were put off, and uses links that have come up.
  void tick();
  void forget(const std::function<bool(const LinkKey&)>& lost);

  Intake on_header(const LinkKey& from, const FrameHeader& header);
  void on_frame(const LinkKey& from, const Frame& frame);

  [[nodiscard]] bool warm() const { return unseen_ == 0; }
  [[nodiscard]] bool complete() const { return off_target_ == 0; }
  [[nodiscard]] double fraction() const;
  // The state at which the chunk has been stored; 0 if it has not.
  [[nodiscard]] uint64_t stored_at(uint32_t chunk_id) const;
  [[nodiscard]] int64_t fruitless_ticks() const { return fruitless_ticks_; }
  [[nodiscard]] const Tiling& tiling() const { return *tiling_; }

 private:
  struct Entry {
    uint64_t state = 0;
    bool seen = false;
    uint64_t request = 0;  // Outstanding if not 0.
    LinkKey source;
    size_t load = 0;
  };

  [[nodiscard]] size_t index_of(const Chunk& chunk) const;
  [[nodiscard]] const Chunk* awaited(const LinkKey& from, const FrameHeader& header) const;
  void enqueue(size_t index);
  void release(Entry& entry);
  void pump();
  bool request_first(std::deque<size_t>& queue);

  Links& links_;
  BufferPool& pool_;
  std::shared_ptr<const Tiling> tiling_;
  Receptacle& receptacle_;
  Sources sources_;
  std::vector<Entry> entries_;
  uint64_t target_ = 0;
  uint64_t round_ = 0;
  size_t unseen_;
  size_t off_target_;
  std::deque<size_t> stale_;
  std::deque<size_t> fresh_;
  std::vector<size_t> put_off_;
  std::map<LinkKey, size_t> loads_;
  uint64_t turn_ = 0;
  int64_t fruitless_ticks_ = 0;
};

}  // namespace zeroband
