// The user's training settings, what the tuner makes of them, and the rules of one round.
#pragma once

#include <string>
#include <vector>

#include "base/record.h"
#include "base/types.h"
#include "codec/codec.h"

namespace zeroband {

BOOST_DESCRIBE_ENUM(CodecId, fp32, bf16, int8, int4, int2)

struct Setting {
  std::string name;
  std::string value;
  bool operator==(const Setting&) const = default;
};
ZEROBAND_RECORD(Setting, name, value)

// Which of a policy's values are the user's own. The tuner leaves those alone.
struct Given {
  bool period = false;
  bool fragments = false;
  bool overlap = false;
  bool codec = false;
  bool lr = false;
  bool momentum = false;
  bool tune = false;
  bool operator==(const Given&) const = default;
};
ZEROBAND_RECORD(Given, period, fragments, overlap, codec, lr, momentum, tune)

constexpr uint32_t kMaxFragments = 64;

// The user's training settings, from which each round's plan is made.
struct Policy {
  uint64_t period_steps = 1;  // H; 0 if it is a time.
  double period_seconds = 0;
  uint32_t fragments = 1;  // Of the model. Where the tuner chooses, a round takes several.
  uint64_t overlap = 0;
  CodecId codec_up = CodecId::fp32;
  CodecId codec_down = CodecId::fp32;
  float lr = 0;
  float momentum = 0;
  bool tuned = false;
  Given given;
  bool operator==(const Policy&) const = default;
};
ZEROBAND_RECORD(Policy, period_steps, period_seconds, fragments, overlap, codec_up, codec_down, lr,
                momentum, tuned, given)

// All that `zeroband set` has changed in a run. Each amendment replaces the one before.
struct Amendment {
  Id id = 0;  // 0 if there is none.
  std::string by;
  std::vector<Setting> settings;  // Those that overrule the islands' own.
  Policy policy;                  // With all settings, changed or not.
  bool operator==(const Amendment&) const = default;
};
ZEROBAND_RECORD(Amendment, id, by, settings, policy)

// The rules of one round.
struct RoundPlan {
  uint32_t fragment = 0;
  uint64_t gap = 1;      // Steps from the start of the previous round to the start of this one.
  double seconds = 0;    // If not 0, each island fills this time with steps instead.
  uint64_t overlap = 0;  // Steps that are taken while the round is in flight.
  CodecId codec_up = CodecId::fp32;    // For contributions.
  CodecId codec_down = CodecId::fp32;  // For their mean.
  float lr = 0;
  float momentum = 0;

  uint32_t span = 1;      // The round takes this many fragments, from `fragment` on.
  bool feedback = false;  // What the codec loses of a contribution goes into the next.
  // If not 0, the round lands as soon as it has arrived, and is waited for only after this many
  // steps. `overlap` is then what is expected.
  uint64_t most_overlap = 0;
  // If not 0, the round goes on without an island that is this many seconds late.
  double grace = 0;
  // If not 0, the round only times the links: it sends zeros for one chunk in this many.
  uint32_t probe = 0;

  [[nodiscard]] bool covers(uint32_t other) const {
    return other >= fragment && other - fragment < span;
  }
  bool operator==(const RoundPlan&) const = default;
};
ZEROBAND_RECORD(RoundPlan, fragment, gap, seconds, overlap, codec_up, codec_down, lr, momentum,
                span, feedback, most_overlap, grace, probe)

// What the tuner has chosen for a whole period.
struct Choice {
  uint64_t period = 0;  // In steps of the fastest island.
  uint32_t rounds = 1;  // In a period. To the user these are its fragments.
  uint64_t overlap = 0;
  CodecId codec_up = CodecId::fp32;
  CodecId codec_down = CodecId::fp32;
  bool own_pace = false;  // Each island takes as many steps as fit between the rounds.
  bool operator==(const Choice&) const = default;
};
ZEROBAND_RECORD(Choice, period, rounds, overlap, codec_up, codec_down, own_pace)

// What the tuner has decided. It travels with the state, and so outlives a coordinator.
struct Tuning {
  bool pinned = false;  // The run continues one from before there was a tuner, and is left alone.
  Choice choice;
  bool adapted = false;    // It has left the starting plan.
  std::string reason;      // For the latest change.
  uint64_t chosen_at = 0;  // The round.
  double waited = 0;       // Under the starting plan: seconds in a period, as a moving average.
  bool outdated = false;   // The policy has changed since the choice was made.
  bool operator==(const Tuning&) const = default;
};
ZEROBAND_RECORD(Tuning, pinned, choice, adapted, reason, chosen_at, waited, outdated)

}  // namespace zeroband
