// Sharers are the ranks of an island that hold the same shards on one host. They have one copy of
// the state between them, in shared memory. A rank with no such neighbour is its only sharer.
//
// For each chunk one of them is the keeper. Only it gets the chunk's result, steps it and fetches
// it. All of them read the whole, so nothing is stepped until they have met.
#pragma once

#include <atomic>
#include <map>
#include <optional>
#include <vector>

#include "base/memory_file.h"
#include "base/types.h"

namespace zeroband {

class Sharers : public std::enable_shared_from_this<Sharers> {
 public:
  // Numbers that each sharer shows to the others.
  enum class Mark : uint8_t {
    arrangement,  // How it has laid out the values of the latest round.
    staged,       // The latest round for which it has copied its part of the weights,
    previewed,    // worked out its part of the change,
    written,      // and has no more use for the staged values.
    stepped,      // The version to which it has brought its chunks.
    term,         // See add_up().
    term_key,
    changes,  // See is_as_at_fork().
  };

  // `firsts` has, for each rank of the island, the first of its sharers. If it is empty, no rank
  // shares.
  Sharers(std::shared_ptr<const MemoryFile> file, std::vector<uint32_t> firsts, uint32_t rank);
  static std::shared_ptr<Sharers> alone(uint32_t rank);

  [[nodiscard]] size_t size() const { return size_; }
  [[nodiscard]] size_t position() const { return position_; }
  // Whether `rank`, which holds the chunk, is the keeper among its own sharers.
  [[nodiscard]] bool keeps(uint32_t rank, uint32_t chunk, uint32_t holder) const;

  // Zeros. Every sharer must ask for the same sizes in the same order. The memory is given back
  // when the last of them has let go of it.
  Buffer allocate(size_t size);

  // True if all the others came within that time. Either all of them get true, or none does.
  bool meet(Time patience);
  void show(Mark mark, uint64_t value);
  [[nodiscard]] std::vector<uint64_t> shown(Mark mark) const;
  // Until all show the value. False if one has exited without, or the time is up.
  [[nodiscard]] bool wait_until(Mark mark, uint64_t value, Time patience) const;
  // The sum of every sharer's term for this key. At least the last to call gets it.
  std::optional<uint64_t> add_up(Id key, uint64_t term);

  // For a forked child: its parent has done nothing since that could change the memory.
  [[nodiscard]] bool is_as_at_fork() const;

 private:
  [[nodiscard]] std::atomic_ref<uint64_t> word(size_t index) const;
  [[nodiscard]] std::atomic_ref<uint64_t> word_of(Mark mark, size_t position) const;
  void note_change();

  std::shared_ptr<const MemoryFile> file_;
  std::vector<uint32_t> firsts_;
  std::map<uint32_t, std::vector<uint32_t>> ranks_by_first_;
  size_t size_ = 1;
  size_t position_ = 0;
  int process_;
  Buffer words_;  // That of the meeting, and then the marks.
  std::atomic<size_t> allocated_;
  std::atomic<uint64_t> changes_ = 0;
};

}  // namespace zeroband
