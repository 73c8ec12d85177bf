// One island of two ranks with its coordinator, driven message by message.
#include <boost/core/lightweight_test.hpp>

#include "membership/rank_barrier.h"
#include "protocol/notes.h"

namespace zeroband {
namespace {

constexpr Time kNow{1000};

Offer offer_of(uint32_t ranks, const std::string& period, const std::string& hardware = "",
               int64_t values = 6) {
  return {.model = {{{"weight", {values}}}},
          .layout = {ranks, {{0}}, {{0, {{0}, {values}}, 0}}},
          .policy = {.period_steps = 6, .fragments = 2},
          .settings = {{"H", period}},
          .hardware = hardware,
          .adaptable = true};
}

class Island {
 public:
  // A call that is queued ahead of the join must leave the offer to it.
  Island() {
    election_.update(kNow, [](IslandProtocol& own) { own.offer(offer_of(2, "3"), {.id = 5}); });
    from_both(Operation{OpKind::call, "first", 1});
    from_both(Operation());
    BOOST_TEST_EQ(directives(), "start 0; ");
    from_both(Done{view().ballot()});
    BOOST_TEST_EQ(directives(), "finish; finish; ");
  }

  void from(uint32_t rank, const RankMessage& message) { barrier_.on_message(kNow, rank, message); }
  void from_both(const RankMessage& message) {
    for (const uint32_t rank : {0, 1}) from(rank, message);
  }
  [[nodiscard]] View view() const { return election_.island().view().value(); }

  // The starts, each with its turn, and the finishes since the last call.
  std::string directives() {
    std::string text;
    for (const Directive& directive : barrier_.take_directives()) {
      if (const auto* start = std::get_if<Start>(&directive)) {
        text += "start " + std::to_string(start->position.turn) + "; ";
      } else if (const auto* finish = std::get_if<Finish>(&directive)) {
        text += finish->outcome.error ? "fail" : "finish";
        text += finish->concurrent ? " call; " : "; ";
      }
    }
    return text;
  }

  // The coordinator's first answer to a newcomer.
  std::string answer_to(const Offer& offer, VersionRange versions = kProtocolVersions) {
    newcomer_ += 2;
    election_.on_message(
        kNow, newcomer_,
        Hello{.run = "run",
              .profile = {newcomer_, std::to_string(newcomer_), {"x"}, {}, 1, 1000, 1000, versions},
              .offer = offer,
              .report = {.state = {.id = 9}, .wants_in = true, .operation = Operation()}});
    for (const Action& action : election_.take_actions()) {
      const auto* send = std::get_if<Send>(&action);
      if (send == nullptr || send->connection != newcomer_ || !send->message) continue;
      return std::visit(
          Overloaded{[](const Refusal& refusal) { return refusal.reason.text; },
                     [](const View& view) { return "version " + std::to_string(view.protocol); },
                     [](const Outcome&) { return std::string("the run's model"); },
                     [](const auto&) { return std::string(); }},
          *send->message);
    }
    return "";
  }

 private:
  Profile profile_{1, "a", {"a0", "a1"}, {}, 1, 1000, 1000};
  Election election_{{"run", {.id = 1, .name = "a", .address = "a0"}, {}, true, Time(1000)},
                     IslandProtocol(profile_, -1),
                     kNow};
  RankBarrier barrier_{election_, profile_, kNow};
  ConnectionId newcomer_ = 0;
};

void calls_run_beside_a_round_and_end_in_order() {
  Island island;
  for (const uint32_t rank : {0, 1}) {
    island.from(rank, Operation{.kind = OpKind::round, .weight = 3, .steps = 3});
    for (const char* signature : {"agreed", rank == 0 ? "this" : "that", "last"}) {
      island.from(rank, Operation{OpKind::call, signature, 1});
    }
  }
  BOOST_TEST_EQ(island.directives(), "start 0; start 1; ");
  island.from(0, Done{island.view().ballot()});
  island.from(1, Failed{island.view().concurrent_ballot()});
  BOOST_TEST_EQ(island.directives(), "start 2; ");  // The round is not redone.
  island.from_both(Done{island.view().concurrent_ballot()});
  BOOST_TEST_EQ(island.directives(), "finish call; ");
  island.from(1, Done{island.view().ballot()});
  BOOST_TEST_EQ(island.directives(), "finish; fail; start 0; ");
  BOOST_TEST_EQ(island.view().state.plan.fragment, 1U);
}

void calls_that_the_others_made_beside_a_round_are_made_alone() {
  IslandProtocol island({1, "a", {"a0"}}, -1);
  const auto last_start = [&] {
    Start last;
    for (const Directive& directive : island.take_directives()) {
      if (const auto* start = std::get_if<Start>(&directive)) last = *start;
    }
    return last;
  };
  const Offer offer = offer_of(1, "3");
  island.offer(offer, {.id = 5});
  island.submit({});
  const IslandView own{.id = 1,
                       .role = Role::active,
                       .taking_part = true,
                       .layout = identify(offer.model, offer.layout)};
  island.on_view({.state = {.id = 5}, .islands = {own}});
  island.submit({.kind = OpKind::round, .weight = 3, .steps = 3});
  const Id round = last_start().ballot;
  island.submit({OpKind::call, "made with the others", 1});
  const Id call = last_start().ballot;
  for (const Id ballot : {call, round}) {
    island.on_done({ballot});
    island.on_outcome({.ballot = ballot, .state = {.id = 6}, .calls_beside = 3});
  }
  std::string made;
  for (const bool yields : {true, false, false, false}) {
    island.submit({.kind = OpKind::call, .weight = 1, .yields = yields});
    const Start start = last_start();
    made += start.alone ? "alone " : "together ";
    island.on_done({start.ballot});
    if (!start.alone) island.on_outcome({.ballot = start.ballot, .state = {.id = 6}});
  }
  BOOST_TEST_EQ(made, "together alone alone together ");
}

// The island votes, and the run then goes on to a state that it has to fetch.
bool keeps_steps_after_voting(bool disconnects) {
  IslandProtocol island({1, "a", {"a0"}}, -1);
  Offer offer = offer_of(1, "3");
  offer.policy.tuned = true;
  island.offer(offer, {.id = 5});
  island.submit({});
  IslandView own{.id = 1,
                 .role = Role::active,
                 .taking_part = true,
                 .layout = identify(offer.model, offer.layout)};
  island.on_view({.attempt = 1, .state = {.id = 5}, .islands = {own}});
  island.submit({.kind = OpKind::round, .weight = 3, .steps = 3});
  island.on_done({island.view().value().ballot()});
  if (disconnects) island.on_disconnected("a coordinator");
  island.on_view({.attempt = 2, .state = {.id = 6}, .islands = {own}});
  island.on_fetched(1, true, true);
  BOOST_TEST(island.report().adopted);
  const Id ballot = island.view().value().ballot();
  island.on_done({ballot});
  island.on_outcome({.ballot = ballot, .state = {.id = 7}});
  return std::get<Finish>(island.take_directives().back()).outcome.keeps_steps;
}

void steps_are_kept_unless_their_vote_may_have_been_committed() {
  BOOST_TEST(keeps_steps_after_voting(false));
  BOOST_TEST(!keeps_steps_after_voting(true));
}

void newcomers_are_screened() {
  Island island;
  const uint16_t version = kProtocolVersions.newest;
  const auto next = static_cast<uint16_t>(version + 1);
  BOOST_TEST_EQ(island.answer_to(offer_of(1, "4")), "H is 4 here and 3 in the run");
  BOOST_TEST_EQ(island.answer_to(offer_of(1, "4", "", 7)), "H is 4 here and 3 in the run");
  BOOST_TEST(island.answer_to(offer_of(1, "3", "a GPU")).starts_with("it has a GPU, and the run"));
  BOOST_TEST_EQ(island.answer_to(offer_of(1, "3", "7 values", 7)), "the run's model");
  BOOST_TEST(island.answer_to(offer_of(1, "3"), {next, next}).starts_with("it speaks protocol"));
  BOOST_TEST_EQ(island.answer_to(offer_of(1, "3"), {version, next}),
                "version " + std::to_string(version));
}

void merged_notes_say_each_thing_once() {
  const auto merged = [](const std::vector<std::string>& notes) {
    return merge_notes(std::vector<std::string_view>(notes.begin(), notes.end()));
  };
  BOOST_TEST_EQ(merged({"", "", ""}), "");
  BOOST_TEST_EQ(merged({"", "text", "text", "[1]"}), "\ntext\n[1]");
  const std::string first = R"({"digests": {"k": "ab"}, "steps": true})";
  BOOST_TEST_EQ(merged({first, R"({"steps": true})", R"({"digests": {"k": "ac"}, "steps": true})"}),
                first + "\n" + R"({"digests":{"k":"ac"}})");
  const auto lines_for = [&](const std::function<std::string(const std::string&)>& note_of) {
    std::vector<std::string> notes(100);
    for (size_t rank = 0; rank < notes.size(); ++rank) notes[rank] = note_of(std::to_string(rank));
    return 1 + static_cast<size_t>(std::ranges::count(merged(notes), '\n'));
  };
  BOOST_TEST_EQ(lines_for([](const auto& rank) { return R"({"a": {"k": )" + rank + "}}"; }),
                kValuesPerKey);
  BOOST_TEST_EQ(lines_for([](const auto& rank) { return R"({"a": {"k)" + rank + R"(": 1}})"; }),
                100U);
}

}  // namespace
}  // namespace zeroband

int main() try {
  zeroband::calls_run_beside_a_round_and_end_in_order();
  zeroband::calls_that_the_others_made_beside_a_round_are_made_alone();
  zeroband::steps_are_kept_unless_their_vote_may_have_been_committed();
  zeroband::newcomers_are_screened();
  zeroband::merged_notes_say_each_thing_once();
  return boost::report_errors();
} catch (const std::exception& error) {
  std::cout << error.what() << '\n';
  return 1;
}
