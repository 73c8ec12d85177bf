// Both ends of a state transfer on one rank: donating to newcomers, and being one.
//
// With an outer step the state is the anchor and momentum, which donors serve while they train.
// Without, it is a snapshot that the paused training thread makes, cut evenly over the chunks.
#pragma once

#include "collective/download.h"
#include "membership/leader.h"
#include "run/ticket.h"

namespace zeroband {

class Transfers final : private Receptacle {
 public:
  Transfers(Links& links, BufferPool& pool, Id island, std::function<void()> ask_for_snapshot);

  void attach(std::shared_ptr<OuterState> state, Lineage lineage);
  void on_view(const View& view, std::shared_ptr<const Tiling> tiling);
  void on_round_start();
  void on_finish(const Lineage& lineage, const std::optional<Update>& update);
  void provide(Buffer snapshot) { snapshot_ = std::move(snapshot); }

  void fetch(const Fetch& fetch);
  void adopt(const Lineage& lineage, Result& result);
  void stop_fetching();
  void tick();

  Intake on_header(const LinkKey& from, const FrameHeader& header);
  void on_frame(const LinkKey& from, const Frame& frame);
  void on_break(const LinkKey& link);

  [[nodiscard]] std::optional<Fetched> progress() const;
  [[nodiscard]] int64_t fruitless_ticks() const {
    return download_ ? download_->fruitless_ticks() : 0;
  }
  [[nodiscard]] double fraction() const { return download_ ? download_->fraction() : 0; }
  [[nodiscard]] const std::shared_ptr<OuterState>& state() const { return state_; }
  [[nodiscard]] const Lineage& lineage() const { return lineage_; }

 private:
  [[nodiscard]] const Holding& holding() const { return *state_->holding(); }

  // donation.cpp
  Frame reply_to(const LinkKey& from, FrameHeader request);
  std::optional<Frame> from_download(const Chunk& chunk, Id have);
  std::optional<Frame> from_log(const Chunk& chunk, Id have);
  std::optional<Frame> from_state(OuterState& state, const Chunk& chunk);
  std::optional<Frame> from_snapshot(const Chunk& chunk);

  void restart_download();
  [[nodiscard]] std::vector<LinkKey> sources_of(const Chunk& chunk) const;
  [[nodiscard]] bool fits(const Chunk& chunk, FrameType type, size_t length) const override;
  void store(const Chunk& chunk, const Buffer& state) override;
  void advance(const Chunk& chunk, const Buffer& updates, bool from_base) override;

  Links& links_;
  BufferPool& pool_;
  Id island_;
  std::function<void()> ask_for_snapshot_;

  std::shared_ptr<OuterState> state_;
  Lineage lineage_;  // The state's, or one round further while an update waits to be applied.
  std::shared_ptr<const Tiling> tiling_;
  std::vector<Party> donors_;
  bool anyone_behind_ = false;
  std::deque<Update> log_;
  std::optional<Buffer> snapshot_;

  Fetch fetch_;
  std::optional<Download> download_;
  std::shared_ptr<OuterState> shadow_;
  std::map<uint32_t, Buffer> snapshot_parts_;
};

}  // namespace zeroband
