// Messages as JSON: an object with one member, whose name is the message's tag.
//
// Readers are tolerant, so that releases can be mixed. They ignore fields and messages that they
// do not know, and give a missing field its default. So writers leave defaults out.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "protocol/channel.h"
#include "protocol/control.h"

namespace zeroband {

std::string serialise(const Message& message);
std::string serialise(const Directive& directive);
std::string serialise(const RankMessage& message);

// `Variant` is one of those three. Gives nothing for an unknown message, and throws PeerError for a
// malformed one.
template <class Variant>
std::optional<Variant> parse(std::string_view text);

}  // namespace zeroband
