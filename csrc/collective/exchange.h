// One rank's part in one attempt at an all-reduce across islands.
//
// In each island one rank, the holder, speaks for a chunk. It sends its island's contribution to
// the chunk's owner, which sums in a fixed order and sends the result back: two hops. Two islands
// both sum every chunk, which gives the same bytes in one hop. The holder passes the result on to
// the other ranks of its island that need it. Inputs are only ever read.
#pragma once

#include <algorithm>
#include <set>
#include <vector>

#include "net/links.h"

namespace zeroband {

struct Party {
  uint64_t island = 0;
  uint64_t layout = 0;
  uint32_t ranks = 0;
};

struct Part {
  uint64_t weight = 0;
  Buffer bytes;  // Empty if the island has nothing to add.
};

// What is being summed, as this rank's chunks 0 to chunks() - 1.
class Summand {
 public:
  virtual ~Summand() = default;

  [[nodiscard]] virtual size_t chunks() const = 0;
  // Ids rise with the index, and mean the same on every rank.
  [[nodiscard]] virtual uint32_t id(size_t chunk) const = 0;
  [[nodiscard]] virtual uint32_t holder(size_t chunk, const Party& party) const = 0;
  [[nodiscard]] virtual std::span<const uint32_t> replicas(size_t chunk) const = 0;
  [[nodiscard]] virtual size_t wire_bytes(size_t chunk) const = 0;

  // Where replicas have different values, the holder gathers their inputs first.
  [[nodiscard]] virtual bool gathers() const { return false; }
  [[nodiscard]] virtual size_t input_bytes(size_t /*chunk*/) const { return 0; }
  virtual Buffer input(size_t /*chunk*/) { return {}; }

  // Called once for each chunk that this rank is the holder of.
  virtual Buffer contribution(size_t chunk, std::span<const Buffer> inputs) = 0;
  virtual void combine(size_t chunk, std::span<const Part> parts, std::byte* out) = 0;
};

struct Tag {
  uint64_t attempt = 0;
  uint64_t sequence = 0;
  uint64_t key = 0;
  bool operator==(const Tag&) const = default;
};

struct Terms {
  Tag across;                  // On frames between islands.
  Tag within;                  // On frames between this island's ranks.
  std::vector<Party> parties;  // In the order of summing.
  std::vector<double> shares;
  size_t self = 0;
  uint32_t rank = 0;
  uint64_t weight = 0;
};

// The encoded result of every chunk.
struct Results {
  Buffer bytes;
  std::vector<size_t> offsets;  // One more than there are chunks.

  [[nodiscard]] Buffer of(size_t chunk) const {
    return bytes.slice(offsets[chunk], offsets[chunk + 1] - offsets[chunk]);
  }
};

class Exchange : public std::enable_shared_from_this<Exchange> {
 public:
  // on_complete runs once this rank has every result. Others may still need its frames then.
  Exchange(Loop& loop, Links& links, BufferPool& pool, Summand& summand, Terms terms,
           std::function<void()> on_complete);
  Exchange(const Exchange&) = delete;
  Exchange& operator=(const Exchange&) = delete;
  ~Exchange();

  void start();
  [[nodiscard]] bool expects(const LinkKey& from, const FrameHeader& header) const;
  // For frames that it expects.
  Buffer buffer_for(const LinkKey& from, const FrameHeader& header);
  void on_frame(const LinkKey& from, Frame frame);

  [[nodiscard]] bool uses(const LinkKey& link) const { return used_.contains(link); }
  [[nodiscard]] double fraction() const {
    return 1 -
           (static_cast<double>(missing_) / std::max(1.0, static_cast<double>(progress_.size())));
  }
  [[nodiscard]] const Results& results() const { return results_; }

 private:
  struct Progress {
    std::vector<std::optional<Buffer>> inputs;  // By replica.
    std::vector<std::optional<Part>> parts;     // By party.
    size_t inputs_missing = 0;
    size_t parts_missing = 0;
    std::optional<Buffer> own;
    int own_uses = 1;
    bool done = false;
  };
  struct Slot {
    size_t chunk;
    size_t index;  // Of the sending replica or party.
  };

  [[nodiscard]] bool direct() const { return terms_.parties.size() <= 2; }
  [[nodiscard]] size_t owner(size_t chunk) const;
  [[nodiscard]] bool sums(size_t chunk) const { return direct() || owner(chunk) == terms_.self; }
  [[nodiscard]] LinkKey holder_in(size_t chunk, size_t party) const;
  [[nodiscard]] LinkKey sibling(uint32_t rank) const;
  [[nodiscard]] const Tag& tag_for(const LinkKey& link) const;
  [[nodiscard]] Slot locate(const LinkKey& from, const FrameHeader& header) const;

  void prepare(size_t chunk);
  void offer(size_t chunk);
  Buffer take_own(size_t chunk);
  void sum_soon(size_t chunk);
  void sum_ready();
  void sum(size_t chunk);
  void deliver(size_t chunk);
  void send(const LinkKey& to, FrameType type, size_t chunk, std::function<Buffer()> payload);

  Loop& loop_;
  Links& links_;
  BufferPool& pool_;
  Summand& summand_;
  Terms terms_;
  std::function<void()> on_complete_;
  Results results_;
  std::vector<Progress> progress_;
  std::deque<size_t> ready_;
  size_t missing_;
  std::set<LinkKey> used_;
};

}  // namespace zeroband
