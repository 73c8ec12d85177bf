// Whose state is corrupt, when the digests of a round's voters show that some island's is.
#pragma once

#include "membership/island_record.h"

namespace zeroband {

struct DigestVerdict {
  Islands corrupt;  // They are to take the others' state.
  Reason deadlock;  // If set, no state is known to be sound, and every voter must stop.
};

DigestVerdict judge_digests(const Islands& voters);

}  // namespace zeroband
