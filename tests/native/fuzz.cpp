// The fuzz target. The first byte chooses what the rest is: frames on a connection, or lines of
// messages for a coordinator. Anything but a PeerError is a bug.
#include "fuzz.h"

#include <sys/socket.h>
#include <unistd.h>

#include <future>
#include <sstream>

#include "net/mailbox.h"
#include "run/wire.h"

namespace zeroband {
namespace {

constexpr size_t kMaxStreamBytes = 60'000;  // It must fit the socket's buffer.

template <class T>
std::optional<T> parse(std::string_view text) {
  try {
    return from_json<T>(text);
  } catch (const PeerError&) {
    return std::nullopt;
  }
}

void feed_frames(std::string_view bytes) {
  static Loop loop("fuzz", [](const std::string&) { std::abort(); });
  std::array<int, 2> ends{};
  bytes = bytes.substr(0, kMaxStreamBytes);
  if (socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()) != 0 ||
      write(ends[1], bytes.data(), bytes.size()) != std::ssize(bytes)) {
    std::abort();
  }
  close(ends[1]);
  std::optional<Mailbox> mailbox;
  std::promise<void> over;
  loop.call([&] {
    mailbox.emplace(loop, std::make_shared<Stream>(Socket::listening(ends[0])),
                    Mailbox::Handlers{[](std::string_view text) { from_json<Message>(text); },
                                      [&](Setback, const std::string&) { over.set_value(); }});
  });
  over.get_future().wait();
  loop.call([&] { mailbox.reset(); });
}

void feed_messages(std::string_view bytes) {
  const Profile profile{1, "host", {"host"}, {}, 1, 1000, 1000};
  Time now{};
  Node node({"run", {.id = 1, .name = "host"}, {}, true, Time(1000)}, Member(profile, 0), now);
  std::istringstream lines{std::string(bytes)};
  ConnectionId visitor = 0;
  for (std::string line; std::getline(lines, line); visitor = (visitor + 2) % 4) {
    parse<Directive>(line);
    parse<RankMessage>(line);
    if (auto message = parse<Message>(line)) node.on_message(now, visitor + 2, std::move(*message));
    node.tick(now += Time(100));
    for (const Action& action : node.take_actions()) {
      const auto* letter = std::get_if<Letter>(&action);
      if (letter != nullptr && letter->message) to_json(*letter->message);
    }
  }
}

}  // namespace

// Well-formed inputs for a fuzzer to start from.
std::vector<std::string> fuzz_seeds() {
  std::string lines = "m";
  std::string frames = "f";
  const auto add = [&](const Message& message) {
    const std::string text = to_json(message);
    FrameHeader header{FrameType::message, static_cast<uint32_t>(text.size())};
    lines += text + '\n';
    frames.append(reinterpret_cast<const char*>(&header), sizeof(header)).append(text);
  };
  Report report{.seen = 999, .state = {.id = 5}, .wants_in = true, .operation = Operation()};
  const Offer offer{{{"weight", {2, 3}}}, {1, {{0}}, {{0, {{0, 0}, {2, 3}}, 0}}}};
  for (const Id id : {2, 3}) {
    add(Hello{"run", {id, std::to_string(id), {"there"}, {}, 1, 1000, 1000}, offer, report});
  }
  report.live = true;
  report.operation = {OpKind::round, "", 3, 3};
  report.vote = {1, 2, 0.5};
  for (const Message& message : std::vector<Message>{report, report, Inquiry{"run"}, Leave()})
    add(message);
  return {lines, frames};
}

}  // namespace zeroband

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::string_view bytes(reinterpret_cast<const char*>(data), size);
  if (bytes.starts_with('f')) zeroband::feed_frames(bytes.substr(1));
  if (bytes.starts_with('m')) zeroband::feed_messages(bytes.substr(1));
  return 0;
}
