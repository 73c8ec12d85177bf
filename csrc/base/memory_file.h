// Memory that several processes can map: a file with no name, on no file system.
//
// So it needs no room in /dev/shm, and goes with the last process that has it, however that ends.
// A forked child shares its pages instead of keeping copies of them.
#pragma once

#include <cstdint>

#include "base/buffer.h"

namespace zeroband {

class MemoryFile {
 public:
  MemoryFile();
  // Takes over a descriptor from memfd_create().
  explicit MemoryFile(int descriptor) : descriptor_(descriptor) {}
  MemoryFile(const MemoryFile&) = delete;
  MemoryFile& operator=(const MemoryFile&) = delete;
  ~MemoryFile();

  static size_t whole_pages(size_t bytes);

  // Both numbers are whole pages. Those that nobody has written are zeros.
  [[nodiscard]] Buffer map(size_t offset, size_t size) const;
  void free(size_t offset, size_t size) const;

  // The kernel ends a claim when its process does. A forked child does not inherit it.
  void claim(uint32_t number) const;
  [[nodiscard]] bool is_claimed_by_another_process(uint32_t number) const;

 private:
  int descriptor_;
};

}  // namespace zeroband
