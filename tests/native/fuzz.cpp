// The fuzz target. The first byte chooses what the rest is: frames on a control connection, lines
// of messages for a coordinator, or data frames. Anything but a PeerError is a bug.
#include "fuzz.h"

#include <sys/socket.h>
#include <unistd.h>

#include <future>
#include <sstream>

#include "membership/election.h"
#include "protocol/json.h"
#include "transport/message_connection.h"

namespace zeroband {
namespace {

constexpr size_t kMaxStreamBytes = 60'000;  // It must fit the socket's buffer.

template <class T>
std::optional<T> try_to_parse(std::string_view text) {
  try {
    return parse<T>(text);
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
  std::optional<MessageConnection> connection;
  std::promise<void> over;
  loop.call([&] {
    connection.emplace(loop, Opened{.stream = std::make_shared<Stream>(Socket::listening(ends[0]))},
                       MessageConnection::Handlers{
                           [](std::string_view text) { parse<Message>(text); },
                           [&](ConnectionError, const std::string&) { over.set_value(); }});
  });
  over.get_future().wait();
  loop.call([&] { connection.reset(); });
}

void feed_messages(std::string_view bytes) {
  const Profile profile{1, "host", {"host"}, {}, 1, 1000, 1000};
  Time now{};
  Election election({"run", {.id = 1, .name = "host"}, {}, true, Time(1000)},
                    IslandProtocol(profile, 0), now);
  std::istringstream lines{std::string(bytes)};
  ConnectionId peer = 0;
  for (std::string line; std::getline(lines, line); peer = (peer + 2) % 4) {
    try_to_parse<Directive>(line);
    try_to_parse<RankMessage>(line);
    if (auto message = try_to_parse<Message>(line))
      election.on_message(now, peer + 2, std::move(*message));
    election.tick(now += Time(100));
    for (const Action& action : election.take_actions()) {
      const auto* send = std::get_if<Send>(&action);
      if (send != nullptr && send->message) serialise(*send->message);
    }
  }
}

}  // namespace

// Well-formed inputs for a fuzzer to start from.
std::vector<std::string> fuzz_seeds() {
  std::string lines = "m";
  std::string frames = "f";
  std::string deflated = "f";
  MessageCompression compression;
  const auto append = [](std::string& to, Frame frame) {
    frame.header.length = static_cast<uint32_t>(frame.payload.size());
    to.append(reinterpret_cast<const char*>(&frame.header), sizeof(FrameHeader));
    to.append(frame.payload.text());
  };
  const auto add = [&](const Message& message) {
    const Buffer text = Buffer::copy_of(serialise(message));
    lines.append(text.text()).push_back('\n');
    append(frames, {{FrameType::message}, text});
    append(deflated, compression.frame_of(text));
  };
  Report report{.seen = 999, .state = {.id = 5}, .wants_in = true, .operation = Operation()};
  const Offer offer{.model = {{{"listed", {2, 3}}, {"ruled", {5, 4}}}},
                    .layout = {.ranks = 1,
                               .groups = {{0}},
                               .shards = {{0, {{0, 0}, {2, 3}}, 0}},
                               .grids = {{{{0, 2}, {1, 2}}, {0, 0, 0, 0}}},
                               .rules = {{{5, 4}, 0}},
                               .rule_of = {kNoRule, 0}}};
  for (const Id id : {2, 3}) {
    add(Hello{"run", {id, std::to_string(id), {"there"}, {}, 1, 1000, 1000}, offer, report});
  }
  report.live = true;
  report.operation = {OpKind::round, "", 3, 3};
  report.vote = {1, 2, 0.5};
  for (const Message& message : std::vector<Message>{report, report, StatusRequest{"run"}, Leave()})
    add(message);
  std::vector<std::string> seeds = data_frame_seeds();
  seeds.insert(seeds.end(), {lines, frames, deflated});
  return seeds;
}

}  // namespace zeroband

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::string_view bytes(reinterpret_cast<const char*>(data), size);
  if (bytes.starts_with('f')) zeroband::feed_frames(bytes.substr(1));
  if (bytes.starts_with('m')) zeroband::feed_messages(bytes.substr(1));
  if (bytes.starts_with('d')) zeroband::feed_data_frames(bytes.substr(1));
  return 0;
}
