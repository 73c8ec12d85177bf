// Merges the notes that an island's ranks send with one operation.
#pragma once

#include <span>
#include <string>
#include <string_view>

namespace zeroband {

// Of the values that ranks give for one key of one member, this many are sure to be passed on.
constexpr size_t kValuesPerKey = 8;

// A line for each note, rank 0's first and whole. The result must not grow with ranks times
// tensors, so a later note that is a JSON object loses each member that adds nothing: one that
// repeats an earlier note's, or an object each of whose values does so or is one too many for its
// key. Readers can therefore tell that ranks differ, but cannot count them.
std::string merge_notes(std::span<const std::string_view> notes);

}  // namespace zeroband
