#include "protocol/notes.h"

#include <algorithm>
#include <boost/json/parse.hpp>
#include <boost/json/serialize.hpp>
#include <map>
#include <unordered_map>
#include <unordered_set>
#include <vector>

namespace zeroband {
namespace {

// What the notes so far have said under one member's name.
class SaidSoFar {
 public:
  // True if it is to be passed on.
  bool add(const boost::json::value& value) {
    const boost::json::object* object = value.if_object();
    if (object == nullptr || object->empty()) {
      return whole_.insert(boost::json::serialize(value)).second;
    }
    bool adds = false;
    for (const auto& member : *object) {
      auto& values = by_key_[member.key()];
      if (values.size() < kValuesPerKey && std::ranges::count(values, member.value()) == 0) {
        values.push_back(member.value());
        adds = true;
      }
    }
    return adds;
  }

 private:
  std::unordered_set<std::string> whole_;
  std::unordered_map<std::string, std::vector<boost::json::value>> by_key_;
};

std::string what_is_new(std::string_view note, std::map<std::string, SaidSoFar>& said) {
  boost::json::parse_options options;
  options.numbers = boost::json::number_precision::precise;
  boost::system::error_code error;
  const boost::json::value parsed = boost::json::parse(note, error, {}, options);
  if (!parsed.is_object()) return std::string(note);
  boost::json::object kept;
  for (const auto& member : parsed.get_object()) {
    if (said[member.key()].add(member.value())) kept[member.key()] = member.value();
  }
  if (kept.size() == parsed.get_object().size()) return std::string(note);
  return kept.empty() ? "" : boost::json::serialize(kept);
}

}  // namespace

std::string merge_notes(std::span<const std::string_view> notes) {
  std::string merged(notes.front());
  std::unordered_set<std::string_view> distinct{"", notes.front()};
  std::map<std::string, SaidSoFar> said;
  for (const std::string_view note : notes) {
    if (!distinct.insert(note).second) continue;
    if (said.empty()) what_is_new(notes.front(), said);  // Most often there is no second note.
    const std::string line = what_is_new(note, said);
    if (!line.empty()) merged += "\n" + line;
  }
  return merged;
}

}  // namespace zeroband
