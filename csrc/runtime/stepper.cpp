#include "runtime/stepper.h"

#include "runtime/sigterm.h"

namespace zeroband {
namespace {

// Of the shards' seals, those for which this rank is the first replica.
Id part_of_checksum(const LocalModel& model, std::span<const Id> seals) {
  Id sum = 0;
  for (size_t index = 0; index < seals.size(); ++index) {
    const uint32_t first = model.offer.layout.groups[model.shards[index].group].front();
    if (first == model.rank) sum += seals[index];
  }
  return sum;
}

}  // namespace

Stepper::Stepper(Config config)
    : config_(std::move(config)), thread_(1, [](const Executor::Task& /*done*/) {}) {}

// The other sharers count on every step that has been begun.
Stepper::~Stepper() {
  std::promise<void> idle;
  thread_.offload([&] { idle.set_value(); }, {});
  idle.get_future().wait();
}

void Stepper::preview(std::function<void()> start, std::shared_ptr<Work> work,
                      std::shared_ptr<Mode> mode, ShardArrays given, ShardArrays out,
                      uint64_t round) {
  const auto job = [this, start = std::move(start), work = std::move(work), mode = std::move(mode),
                    given = std::move(given), out = std::move(out), round] {
    start();
    work->wait_until_done();
    try {
      mode->use_workers(config_.workers);
      if (const auto& update = work->result().round.update) mode->preview(*update, given, out);
    } catch (const std::exception&) {
      failure_ = std::current_exception();
    }
    mode->sharers()->show(Sharers::Mark::previewed, round);
  };
  thread_.offload(job, {});
}

std::optional<Stepped> Stepper::step(std::shared_ptr<Work> work, std::shared_ptr<Mode> mode,
                                     ShardArrays out, Time patience) {
  const auto met = std::make_shared<std::promise<bool>>();
  const auto job = std::make_shared<std::packaged_task<std::optional<std::vector<Id>>()>>(
      [this, met, work = std::move(work), mode = std::move(mode), out = std::move(out),
       patience]() mutable -> std::optional<std::vector<Id>> {
        // The future outlives this call, and must not keep a whole state alive.
        const std::shared_ptr<Mode> state = std::move(mode);
        const std::shared_ptr<Work> done = std::move(work);
        if (failure_) {
          met->set_exception(failure_);
          return std::nullopt;
        }
        // Those who have met it save a checkpoint at SIGTERM, for which they need its part.
        const SigtermDelay delay;
        const auto lock = state->lock();
        const std::optional<Update>& update = done->result().round.update;
        const bool all_came =
            !update || (!SigtermListener::is_fatal() && state->sharers()->meet(patience));
        met->set_value(all_came);
        if (!all_came || (update && !apply(*state, *update, out))) return std::nullopt;
        done->result().round.update.reset();
        std::vector<Id> seals = state->seals();
        if (state->is_sealed() && !done->result().outcome.model) {
          config_.report(
              {done->result().outcome.state.id, part_of_checksum(*state->model(), seals)});
        }
        return seals;
      });
  Stepped stepped = job->get_future();
  std::future<bool> all_came = met->get_future();
  thread_.offload([job] { (*job)(); }, {});
  return all_came.get() ? std::optional(std::move(stepped)) : std::nullopt;
}

bool Stepper::apply(Mode& mode, const Update& update, const ShardArrays& out) const {
  mode.use_workers(config_.workers);
  mode.apply(update, out);
  Sharers& sharers = *mode.sharers();
  if (sharers.size() == 1) return true;
  sharers.show(Sharers::Mark::stepped, update.to);
  if (!sharers.wait_until(Sharers::Mark::stepped, update.to, config_.longest_step)) {
    config_.fail("another rank on this host has died or hung during its part of an outer step");
    return false;
  }
  mode.settle(update);
  return true;
}

}  // namespace zeroband
