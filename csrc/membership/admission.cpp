#include "membership/admission.h"

#include <limits>

#include "membership/steering.h"

namespace zeroband {
namespace {

constexpr int32_t kMaxIndex = 1 << 30;

bool established(const IslandRecord* island) {
  return island->report().live || island->report().active;
}

// The island that the others must agree with: the running one with most work, else the earliest.
template <class Earlier>
const IslandRecord* reference_of(const Islands& islands, Earlier earlier) {
  return *std::ranges::min_element(islands, [&](const IslandRecord* a, const IslandRecord* b) {
    if (a->report().live != b->report().live) return a->report().live;
    if (a->report().live) return outranks(a->report().state, b->report().state);
    return earlier(a, b);
  });
}

// The islands of a running run narrow the range first, so that a newcomer cannot push them out.
void screen_versions(Islands& islands, Screening& result) {
  Islands ordered = islands;
  std::ranges::stable_partition(ordered, established);
  VersionRange common{0, std::numeric_limits<uint16_t>::max()};
  for (IslandRecord* island : ordered) {
    const VersionRange narrowed = overlap_of(common, island->profile.versions);
    if (narrowed.empty()) {
      result.refused.emplace_back(
          island, Reason{incompatibility(island->profile.versions, common, "the run")});
      std::erase(islands, island);
    } else {
      common = narrowed;
    }
  }
}

void screen_evicted(const Roster& roster, Islands& islands, Screening& result) {
  std::erase_if(islands, [&](IslandRecord* island) {
    const Reason reason = eviction_of(roster, *island);
    if (reason) result.refused.emplace_back(island, reason);
    return static_cast<bool>(reason);
  });
}

void screen_profiles(const Roster& roster, Islands& islands, Screening& result) {
  if (islands.empty()) return;
  const IslandRecord* reference =
      reference_of(islands, [](const IslandRecord* a, const IslandRecord* b) {
        return established(a) && !established(b);
      });
  std::erase_if(islands, [&](IslandRecord* island) {
    const Reason reason{settings_difference(island->profile.settings, reference->profile.settings,
                                            roster.amended_settings())};
    if (reason) result.refused.emplace_back(island, reason);
    return static_cast<bool>(reason);
  });
}

bool includes(const Model& whole, const Model& part) {
  const auto key = [](const Parameter& each) { return std::tie(each.name, each.shape); };
  return std::ranges::includes(whole.parameters, part.parameters, {}, key, key);
}

// The island's offer is not the run's, and will not become so by waiting.
void refuse_or_correct(IslandRecord* island, const Offer& run, const std::string& difference,
                       Screening& result) {
  const Offer& own = *island->offer;
  // A script's successive models may each have their own settings.
  if (!difference.empty() && own.model.generation == run.model.generation) {
    result.refused.emplace_back(island, Reason{difference});
  } else if (own.adaptable) {
    result.corrected.emplace_back(island, &run);
  } else {
    result.refused.emplace_back(
        island, Reason{"its model differs: " + first_difference(own.model, run.model)});
  }
}

// Why an island may neither replace the run's state with its checkpoint nor give that up for it.
Reason checkpoint_conflict(const IslandRecord& island, const StateVersion& run) {
  const StateVersion& own = island.report().state;
  const bool sound = own.id != 0;
  if (sound && own.work > run.work) {
    if (!island.offer->other_run) return {};
    return {
        "its checkpoint has more work than the run, but was saved under another ZEROBAND_RUN. If "
        "the run was rolled back, start this island without the checkpoint; if not, restart the "
        "run from it",
        Cause::unrelated_history};
  }
  const bool not_fresh = run.work > 0 || run.loaded > island.offer->loaded;
  if (own.work == 0 || own.history == run.history || (own.history == 0 && not_fresh)) return {};
  if (!sound) {
    return {
        "its checkpoint is damaged, and the run does not continue that checkpoint's history; start "
        "it from a sound checkpoint, or without one",
        Cause::unrelated_history};
  }
  return {
      "its checkpoint comes from a history unrelated to this run's; start it "
      "without the checkpoint, or give it another ZEROBAND_RUN",
      Cause::unrelated_history};
}

// The island's checkpoint may bring its own model: it is of the run's history, or has thawed more
// layers than the run's fresh islands have.
bool may_bring_model(const IslandRecord& island, const Offer& offer, const StateVersion& run) {
  const StateVersion& own = island.report().state;
  const bool related = own.history == run.history || includes(island.offer->model, offer.model);
  return own.id != 0 && related && !island.offer->other_run;
}

bool offers_more(const IslandRecord* a, const IslandRecord* b) {
  return std::pair(b->report().state.work, a->offered_at) <
         std::pair(a->report().state.work, b->offered_at);
}

// Before any work, a tensor that only the earliest island has must not shut the others out. The
// run starts without it, and that island adds it later if it belongs to the model.
const IslandRecord* first_reference(const Islands& islands) {
  const IslandRecord* reference = reference_of(islands, offers_more);
  const auto is_fresh = [](const IslandRecord* island) {
    return !island->report().live && island->report().state.work == 0;
  };
  if (!std::ranges::all_of(islands, is_fresh)) return reference;
  for (const IslandRecord* other : islands) {
    const Model& whole = reference->offer->model;
    const Model& part = other->offer->model;
    if (reference->offer->adaptable && part.generation == whole.generation &&
        part.parameters.size() < whole.parameters.size() && includes(whole, part)) {
      reference = other;
    }
  }
  return reference;
}

bool asks_to_train(const IslandRecord& island) {
  return island.pending(OpKind::join) || island.pending(OpKind::round);
}

void screen_offers(const Roster& roster, Islands islands, Screening& result) {
  std::erase_if(islands, [](const IslandRecord* island) { return !island->offer; });
  if (islands.empty()) return;
  const auto holder = std::ranges::find_if(islands, [&](const IslandRecord* island) {
    return roster.state.id != 0 && roster.holds(*island);
  });
  const bool held = holder != islands.end();
  const IslandRecord* reference = held ? *holder : first_reference(islands);
  // A holder that has only just fetched the state still reports its earlier one.
  const StateVersion& run = held ? roster.state : reference->report().state;
  if (run.revising) return;
  const RunTerms terms{reference->offer->settings, reference->offer->hardware};
  for (IslandRecord* island : islands) {
    const StateVersion& own = island->report().state;
    const bool has_trained = island->report().live || island->let_in;
    const bool same_model = island->model == reference->model;
    const std::string difference =
        terms_difference(*island->offer, terms, same_model, roster.amended_settings());
    if (same_model && difference.empty()) {
      const Reason conflict = checkpoint_conflict(*island, run);
      if (conflict && held && !has_trained) result.refused.emplace_back(island, conflict);
      continue;
    }
    const bool may_lead =
        has_trained || (difference.empty() && may_bring_model(*island, *reference->offer, run));
    if (!asks_to_train(*island) || roster.ahead(*island) || (may_lead && own.work > run.work))
      continue;
    // A correction names the run's state, so a running island waits until that is chosen.
    if (island->report().live && !held) continue;
    refuse_or_correct(island, *reference->offer, difference, result);
  }
}

}  // namespace

bool plausible(const Report& report) {
  const Metrics& metrics = report.metrics;
  const auto is_short = [](const Number& each) { return each.name.size() <= kMaxNumberNameBytes; };
  return metrics.numbers.size() <= kMaxNumbers && std::ranges::all_of(metrics.numbers, is_short) &&
         metrics.speeds.size() <= kMaxSpeeds && report.index < kMaxIndex &&
         report.next_index < kMaxIndex && metrics.bytes_per_second >= 0 &&
         metrics.bytes_per_second < 1e15;
}

std::string flaw_in(const Hello& hello) {
  const Profile& profile = hello.profile;
  if (profile.id == 0 || profile.addresses.empty() || profile.versions.empty() ||
      !plausible(hello.report)) {
    return "its hello is malformed";
  }
  if (!hello.offer) return "";
  if (hello.offer->layout.ranks != profile.addresses.size()) {
    return "its layout is for another number of ranks";
  }
  try {
    validate(hello.offer->model, hello.offer->layout);
    size_t shards = 0;
    for (const Layout& layout : hello.layouts) shards += validate(hello.offer->model, layout);
    if (shards > 2 * kMaxShards) return "the layouts of its download have too many shards";
  } catch (const std::invalid_argument& error) {
    return error.what();
  }
  return "";
}

Screening screen(Roster& roster) {
  Screening result;
  Islands remaining = roster.all();
  screen_evicted(roster, remaining, result);
  screen_versions(remaining, result);
  screen_profiles(roster, remaining, result);
  screen_offers(roster, std::move(remaining), result);
  return result;
}

}  // namespace zeroband
