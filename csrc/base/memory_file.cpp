#include "base/memory_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <string>
#include <system_error>

namespace zeroband {
namespace {

using FileLock = struct flock;

[[noreturn]] void throw_errno(const std::string& what) {
  throw std::system_error(errno, std::generic_category(), "zeroband: cannot " + what);
}

FileLock lock_on(uint32_t byte) {
  return {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = byte, .l_len = 1};
}

}  // namespace

MemoryFile::MemoryFile() : descriptor_(memfd_create("zeroband", MFD_CLOEXEC)) {
  if (descriptor_ < 0) throw_errno("make shared memory");
}

MemoryFile::~MemoryFile() { close(descriptor_); }

size_t MemoryFile::whole_pages(size_t bytes) {
  const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  return (bytes + page - 1) / page * page;
}

Buffer MemoryFile::map(size_t offset, size_t size) const {
  // Unlike ftruncate(), this never shortens a file that another process has just lengthened.
  int failed = 0;
  do {
    failed = fallocate(descriptor_, 0, static_cast<off_t>(offset + size - 1), 1);
  } while (failed != 0 && errno == EINTR);
  void* data = failed != 0 ? MAP_FAILED
                           : mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor_,
                                  static_cast<off_t>(offset));
  if (data == MAP_FAILED) {
    throw_errno("get " + std::to_string((size + 999'999) / 1'000'000) +
                " MB of host memory; see `ulimit -v` and `ulimit -f`");
  }
  madvise(data, size, MADV_HUGEPAGE);
  const std::shared_ptr<void> owner(data, [size](void* p) { munmap(p, size); });
  return {owner, static_cast<std::byte*>(data), size};
}

void MemoryFile::free(size_t offset, size_t size) const {
  fallocate(descriptor_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(offset),
            static_cast<off_t>(size));
}

void MemoryFile::claim(uint32_t number) const {
  FileLock lock = lock_on(number);
  if (fcntl(descriptor_, F_SETLK, &lock) != 0) throw_errno("lock shared memory");
}

bool MemoryFile::is_claimed_by_another_process(uint32_t number) const {
  FileLock lock = lock_on(number);
  return fcntl(descriptor_, F_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
}

}  // namespace zeroband
