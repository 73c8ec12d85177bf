#include "collective/reducer.h"

namespace zeroband {

void Reducer::start(const Start& start, const View& view, std::string_view signature,
                    std::shared_ptr<const Reduction> reduction,
                    std::function<void(Summary)> on_complete) {
  drop();
  std::vector<const IslandView*> islands;
  for (const IslandView& island : view.islands) {
    if (start.alone ? island.id == context_.island : island.taking_part) islands.push_back(&island);
  }
  // Indices survive a restart, so a resumed run sums in the same order.
  std::ranges::sort(islands, {}, &IslandView::index);
  Attempt attempt{.purpose = purpose_,
                  .across = start.position,
                  .within = {.attempt = ++starts_},
                  .key = mix(start.ballot, signature),
                  .weight = start.weight};
  for (const IslandView* island : islands) {
    if (island->addresses.empty()) throw PeerError("the coordinator sent an island with no ranks");
    if (island->id == context_.island) attempt.self = attempt.participants.size();
    attempt.participants.push_back(
        {island->id, island->layout, static_cast<uint32_t>(island->addresses.size())});
    attempt.shares.push_back(island->share);
  }
  if (!start.alone) skip_to(start.position);
  ballot_ = start.ballot;
  all_reduce_.emplace(context_, std::move(reduction), std::move(attempt), std::move(on_complete));
  all_reduce_->start();
}

void Reducer::drop() {
  all_reduce_.reset();
  ballot_ = 0;
}

Reception Reducer::on_header(const LinkKey& from, const FrameHeader& header) {
  if (running() && all_reduce_->expects(from, header)) {
    return {Reception::Kind::read, all_reduce_->buffer_for(from, header)};
  }
  const Position position = header.as<ReduceFields>().position();
  const bool over =
      from.island == context_.island ? position.attempt <= starts_ : position < across_;
  return {over ? Reception::Kind::skip : Reception::Kind::pause, {}};
}

void Reducer::on_frame(const LinkKey& from, Frame frame) {
  if (running() && all_reduce_->expects(from, frame.header)) {
    all_reduce_->on_frame(from, std::move(frame));
  }
}

const AllReduce& Reducer::committed(Id ballot) const {
  if (!running() || ballot != ballot_) throw std::logic_error("a commit of another ballot");
  return *all_reduce_;
}

}  // namespace zeroband
