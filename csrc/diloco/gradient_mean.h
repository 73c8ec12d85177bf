// ddp and dpu: a round sends gradients, and gives back their mean.
//
// The state is the script's weights and optimizer. A donor's training thread packs them into a
// snapshot while it waits in a round, and that is cut evenly over the chunks, rank to rank.
// Twins, which are ranks with equal snapshots, each fetch a part of theirs and pass it on.
#pragma once

#include "diloco/mode.h"

namespace zeroband {

class GradientMean final : public Mode {
 public:
  // Every replica has a state of its own, so it must be the only one of its `sharers`.
  explicit GradientMean(std::shared_ptr<const LocalModel> model,
                        std::shared_ptr<Sharers> sharers = nullptr);

  [[nodiscard]] double read(const Segment& segment, const ShardArray& given, float scale,
                            std::span<float> out) const override;
  // Both write the mean to `out`.
  void preview(const Update& update, const ShardArrays& given,
               const ShardArrays& out) const override;
  void apply(const Update& update, const ShardArrays& out) override { preview(update, {}, out); }

  void on_commit(const std::optional<Update>& /*update*/) override { snapshot_.reset(); }
  [[nodiscard]] std::shared_ptr<Mode> blank() const override {
    return std::make_shared<GradientMean>(model(), sharers());
  }
  std::optional<Buffer> complete() override;
  [[nodiscard]] bool lacks_snapshot() const override { return !snapshot_; }
  void provide_snapshot(const Buffer& snapshot) override { snapshot_ = snapshot; }

  [[nodiscard]] uint32_t transfer_rank(const Tiling& /*tiling*/, const Chunk& chunk,
                                       Id /*layout*/) const override {
    return twins_[chunk.id % twins_.size()];
  }
  std::optional<Donation> donate(const Tiling& tiling, const Chunk& chunk, Id have, Id committed,
                                 BufferPool& pool) override;
  Buffer pass_on(const Tiling& tiling, const Chunk& chunk, BufferPool& pool) const override;
  [[nodiscard]] bool fits(const Chunk& chunk, FrameType type, size_t length) const override;
  void take(const Tiling& tiling, const Chunk& chunk, const Donation& donation,
            bool first) override;

 private:
  [[nodiscard]] Buffer part_for(const Tiling& tiling, const Chunk& chunk) const;

  std::vector<uint32_t> twins_;  // This rank's, and itself.
  std::optional<Buffer> snapshot_;
  std::map<uint32_t, Buffer> parts_;  // Of a snapshot that is being fetched, by chunk.
};

}  // namespace zeroband
