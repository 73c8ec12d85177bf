#pragma once

#include "run/outer_state.h"

namespace zeroband {

// The pseudo-gradient of one fragment.
class RoundSummand final : public Summand {
 public:
  RoundSummand(std::shared_ptr<const OuterState> state, std::shared_ptr<const Tiling> tiling,
               uint32_t fragment, ShardArrays weights, float scale, BufferPool& pool);

  [[nodiscard]] size_t chunks() const override { return chunks_.size(); }
  [[nodiscard]] uint32_t id(size_t chunk) const override { return chunks_[chunk].id; }
  [[nodiscard]] uint32_t holder(size_t chunk, const Party& party) const override {
    return tiling_->holder(chunks_[chunk], party.layout);
  }
  [[nodiscard]] std::span<const uint32_t> replicas(size_t chunk) const override {
    return tiling_->replicas(chunks_[chunk], holding_.layout_id);
  }
  [[nodiscard]] size_t wire_bytes(size_t chunk) const override {
    return wire_bytes_of(chunks_[chunk], holding_.rules.codec);
  }
  Buffer contribution(size_t chunk, std::span<const Buffer> inputs) override;
  void combine(size_t chunk, std::span<const Part> parts, std::byte* out) override;

  // Of the chunks that this rank has contributed.
  [[nodiscard]] Id digest() const { return digest_; }
  [[nodiscard]] double squares() const { return squares_; }
  [[nodiscard]] Update update(Results results) const {
    return {tiling_, chunks_, std::move(results)};
  }

 private:
  void take_in(const Stretch& stretch, std::span<float> piece);

  std::shared_ptr<const OuterState> state_;
  const Holding& holding_;
  std::shared_ptr<const Tiling> tiling_;
  std::span<const Chunk> chunks_;
  ShardArrays weights_;
  float scale_;  // 0 if the island adds nothing.
  BufferPool& pool_;
  Buffer scratch_;
  Id digest_ = 0;
  double squares_ = 0;
};

}  // namespace zeroband
