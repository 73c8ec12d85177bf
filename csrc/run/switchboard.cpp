#include "run/switchboard.h"

#include <future>

#include "run/wire.h"

namespace zeroband {
namespace {

using namespace std::chrono_literals;

constexpr Time kTimeToSpeak = 10s;
constexpr Time kTimeToClose = 2s;
// The node times out those that it knows. This only clears away the rest.
constexpr Time kLongestSilence = 1h;
constexpr int kMaxRedirects = 3;

Loss loss_of(Setback setback) {
  if (setback == Setback::rejected) return Loss::rejected;
  return setback == Setback::no_server ? Loss::no_server : Loss::closed;
}

Message ask(const Security& security, const std::string& address, const Message& question,
            Time timeout) {
  std::promise<Message> promise;
  auto answer = promise.get_future();
  Loop loop("zb-inquiry", [](const std::string&) {});
  std::optional<Mailbox> mailbox;
  const auto settle = [&](Message message) {
    promise.set_value(std::move(message));
    mailbox.reset();
  };
  loop.call([&] {
    mailbox.emplace(
        loop, security, address, Greeting(),
        Mailbox::Handlers{[&](std::string_view text) { settle(from_json<Message>(text)); },
                          [&](Setback, const std::string& detail) { settle(Refusal{detail}); }});
    mailbox->send(to_json(question));
  });
  const bool answered = answer.wait_for(timeout) == std::future_status::ready;
  loop.stop();
  return answered ? answer.get() : Refusal{"no answer"};
}

}  // namespace

Switchboard::Switchboard(Loop& loop, const Security& security, Node& node,
                         std::function<void()> after)
    : loop_(loop),
      security_(security),
      node_(node),
      after_(std::move(after)),
      ticker_(loop, 25ms, [this] { tick(); }) {}

Mailbox::Handlers Switchboard::handlers_for(ConnectionId id) {
  return {[this, id](std::string_view text) {
            Line& line = lines_.at(id);
            if (line.closing) return;
            auto message = from_json<Message>(text);
            line.spoke = line.spoke || id % 2 == 1 || std::holds_alternative<Hello>(message);
            if (line.spoke) line.deadline = clock_now() + kLongestSilence;
            node_.on_message(clock_now(), id, std::move(message));
            flush();
          },
          [this, id](Setback setback, const std::string& detail) {
            lose(id, loss_of(setback), detail);
          }};
}

void Switchboard::accept(std::shared_ptr<Stream> stream) {
  const auto silent = [](const auto& entry) { return entry.first % 2 == 0 && !entry.second.spoke; };
  if (std::cmp_greater_equal(std::ranges::count_if(lines_, silent), kMaxSilentVisitors)) {
    lines_.erase(std::ranges::find_if(lines_, silent));
  }
  if (lines_.size() >= kMaxLines) return;
  last_visitor_ += 2;
  Line& line = lines_[last_visitor_];
  line.deadline = clock_now() + kTimeToSpeak;
  line.mailbox.emplace(loop_, std::move(stream), handlers_for(last_visitor_));
}

void Switchboard::flush() {
  for (const Action& action : node_.take_actions()) {
    if (const auto* dial = std::get_if<Dial>(&action)) {
      Line& line = lines_[dial->connection];
      line.deadline = clock_now() + kLongestSilence;
      line.mailbox.emplace(loop_, security_, dial->address, Greeting(),
                           handlers_for(dial->connection));
      continue;
    }
    const auto& [id, message] = std::get<Letter>(action);
    const auto found = lines_.find(id);
    if (found == lines_.end() || found->second.closing) continue;
    if (message) {
      found->second.mailbox.value().send(to_json(*message));
    } else {
      hang_up(id);
    }
  }
  after_();
}

void Switchboard::hang_up(ConnectionId id) {
  Line& line = lines_.at(id);
  if (!line.mailbox.value().connected()) {
    lines_.erase(id);
  } else if (!std::exchange(line.closing, true)) {
    line.deadline = clock_now() + kTimeToClose;
    line.mailbox.value().finish();
  }
}

void Switchboard::hang_up_all() {
  for (auto next = lines_.begin(); next != lines_.end();) hang_up((next++)->first);
}

bool Switchboard::drained() const { return lines_.empty(); }

void Switchboard::lose(ConnectionId id, Loss loss, const std::string& detail) {
  const auto line = lines_.extract(id);
  if (line.empty() || line.mapped().closing) return;
  node_.on_lost(clock_now(), id, loss, detail);
  flush();
}

void Switchboard::tick() {
  std::vector<ConnectionId> overdue;
  for (const auto& [id, line] : lines_) {
    if (clock_now() > line.deadline) overdue.push_back(id);
  }
  for (const ConnectionId id : overdue) lose(id, Loss::closed, "no answer");
  node_.tick(clock_now());
  flush();
}

Survey inquire(const Security& security, std::string address, const std::string& run,
               Time timeout) {
  for (int hop = 0; hop <= kMaxRedirects && !address.empty(); ++hop) {
    Message answer = ask(security, address, Inquiry{run}, timeout);
    if (auto* survey = std::get_if<Survey>(&answer)) return std::move(*survey);
    if (const auto* refusal = std::get_if<Refusal>(&answer)) {
      throw PeerError("cannot use the coordinator at " + address + ": " + refusal->reason);
    }
    const auto* redirect = std::get_if<Redirect>(&answer);
    address = redirect != nullptr ? redirect->address : "";
  }
  throw PeerError("the island at that address is itself looking for the coordinator");
}

}  // namespace zeroband
