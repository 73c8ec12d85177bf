#include "runtime/status_client.h"

#include <future>

#include "protocol/json.h"
#include "transport/message_connection.h"

namespace zeroband {
namespace {

constexpr int kMaxRedirects = 3;

Message ask(const Network& network, const std::string& address, const Message& question,
            Time timeout) {
  std::promise<Message> promise;
  auto answer = promise.get_future();
  Loop loop("zb-status", [](const std::string&) {});
  std::optional<MessageConnection> connection;
  const auto settle = [&](Message message) {
    promise.set_value(std::move(message));
    connection.reset();
  };
  const auto on_message = [&](std::string_view text) {
    if (auto message = parse<Message>(text)) settle(std::move(*message));
  };
  const auto on_lost = [&](ConnectionError /*error*/, const std::string& detail) {
    settle(Refusal{{detail}});
  };
  loop.call([&] {
    connection.emplace(loop, network, address, Greeting(),
                       MessageConnection::Handlers{on_message, on_lost});
    connection->send(serialise(question));
  });
  const bool answered = answer.wait_for(timeout) == std::future_status::ready;
  loop.stop();
  return answered ? answer.get() : Refusal{{"no answer"}};
}

}  // namespace

RunStatus request_status(const Network& network, std::string address, const StatusRequest& request,
                         Time timeout) {
  // The island that has redirected here. It can relay if the coordinator is out of reach.
  std::string member;
  for (int hop = 0; hop <= kMaxRedirects && !address.empty(); ++hop) {
    Message answer = ask(network, address, request, timeout);
    if (std::holds_alternative<Refusal>(answer) && !member.empty()) {
      Message relayed = ask(network, via(member), request, timeout);
      if (std::holds_alternative<RunStatus>(relayed)) answer = std::move(relayed);
    }
    if (auto* status = std::get_if<RunStatus>(&answer)) return std::move(*status);
    if (const auto* refusal = std::get_if<Refusal>(&answer)) {
      throw PeerError("cannot use the coordinator at " + address + ": " + refusal->reason.text);
    }
    const auto* redirect = std::get_if<Redirect>(&answer);
    member = std::exchange(address, redirect != nullptr ? redirect->address : "");
  }
  throw PeerError("the island at that address is itself looking for the coordinator");
}

}  // namespace zeroband
