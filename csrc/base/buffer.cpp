#include "base/buffer.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <new>
#include <utility>

namespace zeroband {
namespace {

constexpr size_t kLargeBytes = size_t{1} << 20;
constexpr size_t kMaxSmallSpareBytes = size_t{16} << 20;
constexpr std::align_val_t kAlignment{64};

}  // namespace

Buffer Buffer::allocate(size_t size) {
  if (size <= kLargeBytes) {
    void* data = ::operator new(size, kAlignment);
    const std::shared_ptr<void> owner(data, [](void* p) { ::operator delete(p, kAlignment); });
    return {owner, static_cast<std::byte*>(data), size};
  }
  void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) throw std::bad_alloc();
  madvise(data, size, MADV_HUGEPAGE);
  madvise(data, size, MADV_WIPEONFORK);  // Or a DataLoader's workers would keep copies of it.
  const std::shared_ptr<void> owner(data, [size](void* p) { munmap(p, size); });
  return {owner, static_cast<std::byte*>(data), size};
}

Buffer Buffer::copy_of(std::string_view text) {
  Buffer buffer = allocate(text.size());
  std::ranges::copy(std::as_bytes(std::span(text)), buffer.data());
  return buffer;
}

Buffer BufferPool::take(size_t size) {
  if (size == 0) return {};
  const bool large = size > kLargeBytes;
  const size_t capacity = large ? size : std::bit_ceil(size);
  Buffer whole;
  {
    const std::scoped_lock lock(spares_->mutex);
    if (large) {
      whole = std::exchange(spares_->large, {});
    } else if (auto after = spares_->small.upper_bound(capacity);
               after != spares_->small.begin() && std::prev(after)->first == capacity) {
      whole = std::move(spares_->small.extract(--after).mapped());  // The newest is in cache.
      spares_->small_bytes -= capacity;
    }
  }
  if (whole.size() < size) whole = Buffer::allocate(capacity);
  const std::shared_ptr<void> lease(whole.data(), [spares = spares_, whole, large](void*) {
    const std::scoped_lock lock(spares->mutex);
    if (large) {
      spares->large = whole;
    } else if (spares->small_bytes < kMaxSmallSpareBytes) {
      spares->small.emplace(whole.size(), whole);
      spares->small_bytes += whole.size();
    }
  });
  return {lease, whole.data(), size};
}

std::span<float> scratch_floats(size_t count) {
  thread_local Buffer scratch;
  if (scratch.floats().size() < count) scratch = Buffer::allocate(count * sizeof(float));
  return scratch.floats().first(count);
}

void release_zeros(std::span<std::byte> zeros) {
  const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  void* first = zeros.data();
  size_t size = zeros.size();
  if (std::align(page, page, first, size) != nullptr) {
    madvise(first, size - (size % page), MADV_DONTNEED);
  }
}

}  // namespace zeroband
