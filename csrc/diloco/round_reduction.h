// The arithmetic of a round's all-reduce: one fragment's pseudo-gradients, and their mean weighted
// by steps.
//
// With error feedback a contribution also has the residual, and leaves a new one here. That takes
// the old one's place only when the update is applied, so a try that is dropped changes nothing.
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
                 const RoundPlan& plan, Codecs codecs, ShardArrays given, float scale,
                 BufferPool& pool);

  // Its chunks are those of the round that this rank keeps, and their replicas are the keepers.
  [[nodiscard]] size_t chunks() const override { return kept_.size(); }
  [[nodiscard]] uint32_t id(size_t chunk) const override { return at(chunk).id; }
  [[nodiscard]] uint32_t holder(size_t chunk, const Participant& participant) const override {
    return tiling_->holder(at(chunk), participant.layout);
  }
  [[nodiscard]] std::span<const uint32_t> replicas(size_t chunk) const override {
    return kept_[chunk].keepers;
  }
  [[nodiscard]] size_t plain_bytes(size_t chunk) const override {
    return at(chunk).count * sizeof(float);
  }
  [[nodiscard]] size_t max_bytes(size_t chunk, FrameType type) const override {
    return max_encoded_bytes(at(chunk), codec_for(type));
  }
  [[nodiscard]] bool well_formed(size_t chunk, FrameType type,
                                 std::span<const std::byte> bytes) const override {
    return is_encoding_of(at(chunk), codec_for(type), bytes);
  }
  [[nodiscard]] std::pair<Buffer, Summary> encode(size_t chunk,
                                                  std::span<const Buffer> inputs) const override;
  [[nodiscard]] bool inspects() const override { return mode_->is_sealed(); }
  [[nodiscard]] Summary inspect(size_t chunk) const override;
  size_t combine(size_t chunk, std::span<const Contribution> contributions,
                 std::byte* out) const override;

  [[nodiscard]] const std::shared_ptr<const Tiling>& tiling() const { return tiling_; }
  [[nodiscard]] std::span<const Chunk> all_chunks() const { return chunks_; }
  // The all-reduce's results, by chunk of all_chunks().
  [[nodiscard]] std::vector<Buffer> spread(std::vector<Buffer> results) const;
  // These two are known once the all-reduce is complete.
  [[nodiscard]] std::optional<std::vector<Buffer>> residuals() const;
  [[nodiscard]] Sums sums() const;

 private:
  struct Kept {
    size_t index;  // In chunks_.
    std::vector<uint32_t> keepers;
    // Written only by the chunk's own tasks, which run one after the other.
    mutable Buffer residual;
    mutable Sums sums;
  };

  [[nodiscard]] const Chunk& at(size_t chunk) const { return chunks_[kept_[chunk].index]; }
  [[nodiscard]] const Codec& codec_for(FrameType type) const {
    return type == FrameType::result ? down_ : up_;
  }
  [[nodiscard]] std::pair<Buffer, Summary> contribution_to(size_t chunk) const;
  void add_residual(std::span<const Segment> segments, std::span<float> values) const;

  std::shared_ptr<const Mode> mode_;
  std::shared_ptr<const Tiling> tiling_;
  std::span<const Chunk> chunks_;
  std::vector<Kept> kept_;
  const Codec& up_;
  const Codec& down_;
  bool probes_;
  bool feeds_back_;
  ShardArrays given_;
  float scale_;
  BufferPool& pool_;
};

}  // namespace zeroband
