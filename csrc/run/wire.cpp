#include "run/wire.h"

#include <boost/describe.hpp>
#include <boost/json.hpp>
#include <boost/json/src.hpp>
#include <boost/mp11.hpp>

#include "net/socket.h"

namespace zeroband {

BOOST_DESCRIBE_ENUM(OpKind, join, round, call)
BOOST_DESCRIBE_ENUM(Role, idle, joining, active)
BOOST_DESCRIBE_STRUCT(Parameter, (), (name, shape, fragment))
BOOST_DESCRIBE_STRUCT(Box, (), (offset, size))
BOOST_DESCRIBE_STRUCT(Shard, (), (parameter, box, group))
BOOST_DESCRIBE_STRUCT(Layout, (), (ranks, groups, shards))
BOOST_DESCRIBE_STRUCT(Lineage, (),
                      (id, history, model, round, work, step, islands, first, revision, revising,
                       end))
BOOST_DESCRIBE_STRUCT(Setting, (), (name, value))
BOOST_DESCRIBE_STRUCT(Profile, (),
                      (id, name, addresses, settings, min_islands, heartbeat_timeout_ms,
                       round_timeout_ms, pause_for_joins))
BOOST_DESCRIBE_STRUCT(Offer, (), (model, layout, traits, adaptable))
BOOST_DESCRIBE_STRUCT(Operation, (),
                      (kind, signature, weight, steps, note, revises, total, last, yields))
BOOST_DESCRIBE_STRUCT(Vote, (), (ballot, digest, norm, finite))
BOOST_DESCRIBE_STRUCT(Figures, (),
                      (steps, bytes_sent, bytes_per_second, seconds_waiting, seconds_running,
                       round_seconds, norm))
BOOST_DESCRIBE_STRUCT(Report, (),
                      (seen, attempt, state, live, active, wants_in, operation, vote, failed, warm,
                       fetched, unreachable, accepts, index, index_firm, next_index, seniority,
                       figures))
BOOST_DESCRIBE_STRUCT(Contributor, (), (id, name, ranks, weight, scale, norm, note))
BOOST_DESCRIBE_STRUCT(Outcome, (), (serial, ballot, error, state, contributors, model))
BOOST_DESCRIBE_STRUCT(Peer, (), (id, name, address, accepts))
BOOST_DESCRIBE_STRUCT(Hello, (), (run, profile, offer, report, last_outcome, peers, known))
BOOST_DESCRIBE_STRUCT(Place, (),
                      (id, name, addresses, role, taking_part, behind, founder, accepts, index,
                       seniority, layout, share, scale, traits, blocked))
BOOST_DESCRIBE_STRUCT(Host, (), (id, name, address, standalone, accepts, islands))
BOOST_DESCRIBE_STRUCT(View, (),
                      (serial, host, started, attempt, salt, sequence, state, places, layout_ids,
                       layouts, next_index, reasons, ended))
BOOST_DESCRIBE_STRUCT(Ping, (), (serial, waiting))
BOOST_DESCRIBE_STRUCT(Discard, (), (serial))
BOOST_DESCRIBE_STRUCT(Refusal, (), (reason))
BOOST_DESCRIBE_STRUCT(Redirect, (), (address))
BOOST_DESCRIBE_STRUCT(Leave, (), ())
BOOST_DESCRIBE_STRUCT(Probe, (), (run, from))
BOOST_DESCRIBE_STRUCT(Answer, (), (run, id, hosting, follows))
BOOST_DESCRIBE_STRUCT(Inquiry, (), (run))
BOOST_DESCRIBE_STRUCT(Event, (), (seconds_ago, text))
BOOST_DESCRIBE_STRUCT(IslandSurvey, (), (place, activity, figures))
BOOST_DESCRIBE_STRUCT(Survey, (), (run, coordinator, state, waiting, settings, islands, events))
BOOST_DESCRIBE_STRUCT(Start, (), (ballot, attempt, sequence, weight, scale, alone))
BOOST_DESCRIBE_STRUCT(Fetch, (), (serial, target, round, base))
BOOST_DESCRIBE_STRUCT(Adopt, (), (state))
BOOST_DESCRIBE_STRUCT(Finish, (), (outcome))
BOOST_DESCRIBE_STRUCT(Halt, (), (reason))
BOOST_DESCRIBE_STRUCT(Notice, (), (waiting, within_island))
BOOST_DESCRIBE_STRUCT(LinkHealth, (), (unreachable, settled, accepts))
BOOST_DESCRIBE_STRUCT(Done, (), (ballot, digest, squares, finite))
BOOST_DESCRIBE_STRUCT(Failed, (), (ballot))
BOOST_DESCRIBE_STRUCT(Fetched, (), (serial, warm, complete))
BOOST_DESCRIBE_STRUCT(Pulse, (), (links, figures))
BOOST_DESCRIBE_STRUCT(Bulletin, (),
                      (view, waiting, waiting_within_island, failure, bytes_sent, bytes_per_second,
                       operations, busy, fraction))
BOOST_DESCRIBE_STRUCT(IslandConfig, (),
                      (run, profile, index_wish, rank, siblings, seeds, holds_seed))

namespace {

namespace json = boost::json;

constexpr size_t kMaxDepth = 12;

template <class T>
json::value pack(const T& value) {
  return json::value_from(value);
}

// A variant is [index, value].
template <class... Ts>
json::value pack(const std::variant<Ts...>& variant) {
  return json::array{
      variant.index(),
      std::visit([](const auto& value) { return json::value_from(value); }, variant)};
}

template <class T>
void unpack(const json::value& packed, T& value) {
  value = json::value_to<T>(packed);
}

template <class... Ts>
void unpack(const json::value& packed, std::variant<Ts...>& variant) {
  const auto index = json::value_to<size_t>(packed.at(0));
  if (index >= sizeof...(Ts)) throw std::out_of_range("unknown kind");
  boost::mp11::mp_with_index<sizeof...(Ts)>(
      index, [&](auto known) { unpack(packed.at(1), variant.template emplace<known>()); });
}

}  // namespace

template <class T>
std::string to_json(const T& value) {
  return json::serialize(pack(value));
}

template <class T>
T from_json(std::string_view text) {
  json::parse_options options;
  options.max_depth = kMaxDepth;
  options.numbers = json::number_precision::precise;
  try {
    T value;
    unpack(json::parse(text, {}, options), value);
    return value;
  } catch (const std::exception& error) {
    throw PeerError(std::string("a malformed message: ") + error.what());
  }
}

template std::string to_json(const Message&);
template std::string to_json(const Directive&);
template std::string to_json(const RankMessage&);
template std::string to_json(const Bulletin&);
template std::string to_json(const Outcome&);
template std::string to_json(const Survey&);
template std::string to_json(const std::vector<Place>&);
template Message from_json(std::string_view);
template Directive from_json(std::string_view);
template RankMessage from_json(std::string_view);
template IslandConfig from_json(std::string_view);
template Offer from_json(std::string_view);
template Lineage from_json(std::string_view);
template Operation from_json(std::string_view);

}  // namespace zeroband
