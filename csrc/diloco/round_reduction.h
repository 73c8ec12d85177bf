// The arithmetic of a round's all-reduce: one fragment's pseudo-gradients, and their mean weighted
// by steps.
#pragma once

#include "collective/reduction.h"
#include "diloco/mode.h"

namespace zeroband {

class RoundReduction final : public Reduction {
 public:
  struct Codecs {
    const Codec& up;
    const Codec& down;
  };

  // With a `scale` of 0 the island adds nothing, and `given` is not read.
  RoundReduction(std::shared_ptr<const Mode> mode, std::shared_ptr<const Tiling> tiling,
                 uint32_t fragment, Codecs codecs, ShardArrays given, float scale,
                 BufferPool& pool);

  [[nodiscard]] size_t chunks() const override { return chunks_.size(); }
  [[nodiscard]] uint32_t id(size_t chunk) const override { return chunks_[chunk].id; }
  [[nodiscard]] uint32_t holder(size_t chunk, const Participant& participant) const override {
    return tiling_->holder(chunks_[chunk], participant.layout);
  }
  [[nodiscard]] std::span<const uint32_t> replicas(size_t chunk) const override {
    return tiling_->replicas(chunks_[chunk], mode_->model()->layout_id);
  }
  [[nodiscard]] size_t plain_bytes(size_t chunk) const override {
    return chunks_[chunk].count * sizeof(float);
  }
  [[nodiscard]] size_t max_bytes(size_t chunk, FrameType type) const override {
    return max_encoded_bytes(chunks_[chunk], codec_for(type));
  }
  [[nodiscard]] bool well_formed(size_t chunk, FrameType type,
                                 std::span<const std::byte> bytes) const override {
    return is_encoding_of(chunks_[chunk], codec_for(type), bytes);
  }
  [[nodiscard]] std::pair<Buffer, Summary> encode(size_t chunk,
                                                  std::span<const Buffer> inputs) const override;
  [[nodiscard]] bool inspects() const override { return mode_->is_sealed(); }
  [[nodiscard]] Summary inspect(size_t chunk) const override;
  size_t combine(size_t chunk, std::span<const Contribution> contributions,
                 std::byte* out) const override;

  [[nodiscard]] const std::shared_ptr<const Tiling>& tiling() const { return tiling_; }
  [[nodiscard]] std::span<const Chunk> fragment() const { return chunks_; }

 private:
  [[nodiscard]] const Codec& codec_for(FrameType type) const {
    return type == FrameType::result ? codecs_.down : codecs_.up;
  }

  std::shared_ptr<const Mode> mode_;
  std::shared_ptr<const Tiling> tiling_;
  std::span<const Chunk> chunks_;
  Codecs codecs_;
  ShardArrays given_;
  float scale_;
  BufferPool& pool_;
};

}  // namespace zeroband
