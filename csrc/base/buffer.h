// Shared byte ranges. A frame that is still on its way keeps its bytes alive past an abort.
#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string_view>

namespace zeroband {

class Buffer {
 public:
  Buffer() = default;
  Buffer(const std::shared_ptr<const void>& owner, std::byte* data, size_t size)
      : data_(owner, data), size_(size) {}

  // Not initialised. Pages cost memory only once they are written. Not for a forked child.
  static Buffer allocate(size_t size);
  static Buffer copy_of(std::string_view text);

  [[nodiscard]] std::byte* data() const { return data_.get(); }
  [[nodiscard]] size_t size() const { return size_; }
  [[nodiscard]] bool empty() const { return size_ == 0; }
  [[nodiscard]] Buffer slice(size_t offset, size_t size) const {
    return {data_, data() + offset, size};
  }
  [[nodiscard]] std::span<const std::byte> bytes() const { return {data(), size_}; }
  [[nodiscard]] std::string_view text() const {
    return {reinterpret_cast<const char*>(data()), size_};
  }
  [[nodiscard]] std::span<float> floats() const {
    return {reinterpret_cast<float*>(data()), size_ / sizeof(float)};
  }

 private:
  std::shared_ptr<std::byte> data_;
  size_t size_ = 0;
};

// Reuses buffers, because faulting in fresh pages costs more than filling them.
// It keeps a bounded amount of small ones and the latest large one.
class BufferPool {
 public:
  Buffer take(size_t size);

 private:
  struct Spares {
    std::mutex mutex;
    std::multimap<size_t, Buffer> small;
    size_t small_bytes = 0;
    Buffer large;
  };
  std::shared_ptr<Spares> spares_ = std::make_shared<Spares>();
};

// Working memory of the calling thread, valid until its next call.
std::span<float> scratch_floats(size_t count);

// Gives back the pages behind heap memory that is all zeros. It still reads as zeros.
void release_zeros(std::span<std::byte> zeros);

}  // namespace zeroband
