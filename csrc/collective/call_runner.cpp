#include "collective/call_runner.h"

namespace zeroband {
namespace {

// A rank decides that it is the root when it makes the call. If islands come or go before the call
// runs, the ranks are numbered anew, and the root may be nobody, or two.
Reason flaw_in_roots(const Outcome& outcome, const Call& call) {
  uint64_t roots = 0;
  for (const Contributor& each : outcome.contributors) roots += each.weight;
  if (roots == 0) return {"the root of " + call.signature() + " has been lost"};
  if (roots == 1 || call.kind != CallKind::broadcast) return {};
  return {std::to_string(roots) + " ranks took themselves for the root of " + call.signature() +
          ", because islands joined or left while it was queued; nothing was written, so make the "
          "call again"};
}

}  // namespace

void CallRunner::start(const Start& start, const View& view, const Call& call,
                       std::function<void(Done)> on_done) {
  const Codec* codec = call.codec == CodecId::fp32 ? nullptr : &codec_of(call.codec);
  reduction_ = std::make_shared<CallReduction>(call, codec, ranks_, pool_);
  reducer_.start(start, view, call.signature(), reduction_,
                 [ballot = start.ballot, on_done = std::move(on_done)](Summary /*unused*/) {
                   on_done({.ballot = ballot});
                 });
}

Reason CallRunner::finish(const Outcome& outcome, const Call& call) {
  Reason error = outcome.error;
  if (!error && outcome.ballot != 0) {
    const std::vector<Buffer> results = reducer_.results(outcome.ballot);
    const auto sums = reducer_.deferred_sums(outcome.ballot);
    error = flaw_in_roots(outcome, call);
    if (!error && sums.empty()) reduction_->apply(results, executor_);
    if (!error && !sums.empty()) reduction_->apply_sums(sums, executor_);
  }
  drop();
  return error;
}

void CallRunner::drop() {
  reducer_.drop();
  reduction_.reset();
}

}  // namespace zeroband
