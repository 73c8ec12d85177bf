#include "protocol/json.h"

#include <boost/json/src.hpp>

#include "protocol/record_json.h"

namespace zeroband {
namespace {

namespace json = boost::json;

constexpr size_t kMaxDepth = 16;

// Most messages fit here, and then their JSON values take no allocation.
struct Arena {
  std::array<unsigned char, 8192> bytes;
  json::monotonic_resource resource{bytes.data(), bytes.size()};
};

template <class Variant>
std::string serialise_tagged(const Variant& variant) {
  Arena arena;
  json::value whole(json::object_kind, &arena.resource);
  std::visit(
      [&](const auto& message) {
        records::write(message, whole.get_object()[tag_of(&message)], records::Defaults::left_out);
      },
      variant);
  return json::serialize(whole);
}

template <class... Ts>
void read_tagged(const json::object& whole, std::optional<std::variant<Ts...>>& result) {
  const auto read_if_tagged = [&]<class T>(const T* type) {
    const json::value* found = whole.if_contains(tag_of(type));
    if (found != nullptr) records::read(*found, std::get<T>(result.emplace(std::in_place_type<T>)));
    return found != nullptr;
  };
  (read_if_tagged(static_cast<const Ts*>(nullptr)) || ...);
}

}  // namespace

std::string serialise(const Message& message) { return serialise_tagged(message); }
std::string serialise(const Directive& directive) { return serialise_tagged(directive); }
std::string serialise(const RankMessage& message) { return serialise_tagged(message); }

template <class Variant>
std::optional<Variant> parse(std::string_view text) {
  json::parse_options options;
  options.max_depth = kMaxDepth;
  options.numbers = json::number_precision::precise;
  try {
    Arena arena;
    std::optional<Variant> result;
    read_tagged(json::parse(text, &arena.resource, options).as_object(), result);
    return result;
  } catch (const std::exception& error) {
    throw PeerError(std::string("a malformed message: ") + error.what());
  }
}

template std::optional<Message> parse(std::string_view);
template std::optional<Directive> parse(std::string_view);
template std::optional<RankMessage> parse(std::string_view);

}  // namespace zeroband
