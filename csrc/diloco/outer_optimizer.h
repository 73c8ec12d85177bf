// DiLoCo: one rank's part of the anchor and momentum. A round sends anchor - weights, and its mean
// drives one Nesterov step. Donors serve this state while they train.
#pragma once

#include "diloco/mode.h"
#include "diloco/update_log.h"

namespace zeroband {

// Of values that begin at this position of their parameter. Those that cover it add up to one sum.
Id state_checksum(std::span<const float> anchor, std::span<const float> momentum, size_t position);

class OuterOptimizer final : public Mode {
 public:
  // The arrays are zeros, and lie in the sharers' memory.
  explicit OuterOptimizer(std::shared_ptr<const LocalModel> model,
                          std::shared_ptr<Sharers> sharers = nullptr, Buffer residual = {});

  [[nodiscard]] const Buffer& anchor() const { return anchor_; }
  [[nodiscard]] const Buffer& momentum() const { return momentum_; }
  // The residual is this island's own, and a state that is fetched goes on with the same one. It
  // takes no memory until it is used.
  [[nodiscard]] const Buffer& room_for_residual() const { return residual_; }
  void use_residual() { has_residual_ = true; }
  [[nodiscard]] std::span<const float> residual() const override {
    return has_residual_ ? residual_.floats() : std::span<float>();
  }
  [[nodiscard]] bool has_residual() const { return has_residual_; }

  [[nodiscard]] double read(const Segment& segment, const ShardArray& given, float scale,
                            std::span<float> out) const override;
  [[nodiscard]] Id digest_of(const Segment& segment) const override;
  [[nodiscard]] bool is_sealed() const override { return true; }
  void seal_as(Id version) override;
  [[nodiscard]] Id seal_of(const RoundPlan& plan) const override;
  // Takes the values as they are, after the script's side has written them, for the next seal_as().
  void seal();
  [[nodiscard]] std::vector<Id> seals() const override;

  // Writes the next anchor minus `given`, which is the change for the script's weights.
  void preview(const Update& update, const ShardArrays& given,
               const ShardArrays& out) const override;
  // Takes the outer step, and writes the new anchor to `out`.
  void apply(const Update& update, const ShardArrays& out) override;
  void settle(const Update& update) override;

  void start_at(Id version) override;
  void on_commit(const std::optional<Update>& update) override;
  void forget_updates() override { log_.clear(); }
  [[nodiscard]] std::shared_ptr<Mode> blank() const override;
  std::optional<Buffer> complete() override;

  [[nodiscard]] uint32_t transfer_rank(const Tiling& tiling, const Chunk& chunk,
                                       Id layout) const override {
    return tiling.holder(chunk, layout);
  }
  std::optional<Donation> donate(const Tiling& tiling, const Chunk& chunk, Id have, Id committed,
                                 BufferPool& pool) override;
  Buffer pass_on(const Tiling& tiling, const Chunk& chunk, BufferPool& pool) const override;
  [[nodiscard]] double update_bytes(const Chunk& chunk, CodecId codec) const override;
  [[nodiscard]] bool fits(const Chunk& chunk, FrameType type, size_t length) const override;
  void take(const Tiling& tiling, const Chunk& chunk, const Donation& donation,
            bool first) override;

 private:
  // Of the segment's anchor and momentum, and their places in the parameter.
  [[nodiscard]] Id checksum_of(const Segment& segment) const;
  [[nodiscard]] std::vector<Id> checksums() const;
  [[nodiscard]] std::span<Id> seal_part(size_t sharer) const;
  // Adds the new values' checksums to `seals`, if there are any.
  void step(const Tiling& tiling, const Chunk& chunk, LoggedStep step, const ShardArrays& out,
            std::span<Id> seals);
  // Calls visit(position in the chunk, position in the arrays, count).
  template <class Visit>
  void for_each_segment(const Tiling& tiling, const Chunk& chunk, Visit visit) const;

  Buffer anchor_;
  Buffer momentum_;
  Buffer residual_;
  std::atomic<bool> has_residual_ = false;
  Buffer seal_parts_;  // For each sharer and shard, the checksum of what it has last stepped.
  const OuterOptimizer* base_ = nullptr;  // While this state is being fetched: the island's own.
  UpdateLog log_;
  Id version_ = 0;  // Of the arrays. From a commit until apply(), the log is one round ahead.
  bool half_stepped_ = false;  // From apply() until settle(), the arrays are of no version.
  std::vector<Id> seals_;
  std::optional<Id> sealed_as_;
};

}  // namespace zeroband
