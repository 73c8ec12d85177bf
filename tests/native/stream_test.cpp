// TLS key updates, between two streams whose every record passes through the test, and the
// compression of messages.
#include "transport/stream.h"

#include <sys/socket.h>

#include <algorithm>
#include <boost/core/lightweight_test.hpp>
#include <random>
#include <vector>

#include "transport/compression.h"

namespace zeroband {
namespace {

constexpr size_t kBytes = size_t{2} << 20;
constexpr size_t kRecordBytes = 16384;
constexpr size_t kRecordHeaderBytes = 5;
// RFC 8446: a KeyUpdate message of 5 bytes, its content type, and the tag.
constexpr size_t kKeyUpdateBytes = 22;

using Bytes = std::vector<std::byte>;

// A stream that sends kBytes and receives as many, and the other end of its socket.
struct End {
  End(const Security& security, bool dialled, std::array<int, 2> sockets)
      : stream(Socket::listening(sockets[0])), wire(Socket::listening(sockets[1])) {
    stream.start_tls(security, dialled);
    std::mt19937 random(dialled ? 1 : 2);
    std::ranges::generate(data, [&] { return static_cast<std::byte>(random()); });
  }

  // Both return whether anything moved.
  bool write() {
    const size_t bytes = written < kBytes ? stream.write(std::span(data).subspan(written)) : 0;
    written += bytes;
    return bytes > 0;
  }
  bool read() {
    const size_t bytes = taken < kBytes ? stream.read(std::span(received).subspan(taken)) : 0;
    taken += bytes;
    return bytes > 0;
  }

  Stream stream;
  Stream wire;
  Bytes data = Bytes(kBytes);
  Bytes received = Bytes(kBytes);
  size_t written = 0;
  size_t taken = 0;
  Bytes on_wire;  // All that it has sent.
  size_t passed_on = 0;
};

std::array<int, 2> socket_pair() {
  std::array<int, 2> sockets{};
  BOOST_TEST_EQ(socketpair(AF_UNIX, SOCK_STREAM, 0, sockets.data()), 0);
  return sockets;
}

// It takes no more from one than the other has room for, as a network would.
void pass(End& from, End& to) {
  if (from.passed_on == from.on_wire.size()) {
    Bytes piece(4 * kRecordBytes);
    piece.resize(from.wire.read(piece));
    from.on_wire.insert(from.on_wire.end(), piece.begin(), piece.end());
  }
  const auto rest = std::span(from.on_wire).subspan(from.passed_on);
  if (!rest.empty()) from.passed_on += to.wire.write(rest);
}

// The number of records under each key.
std::vector<size_t> records_by_key(std::span<const std::byte> wire) {
  std::vector<size_t> counts{0};
  while (!wire.empty()) {
    const size_t length =
        (std::to_integer<size_t>(wire[3]) * 256) + std::to_integer<size_t>(wire[4]);
    if (length == kKeyUpdateBytes) {
      counts.push_back(0);
    } else {
      ++counts.back();
    }
    wire = wire.subspan(kRecordHeaderBytes + length);
  }
  return counts;
}

void keys_are_updated_while_both_sockets_are_full(size_t records_per_key) {
  const Security security("token", false, records_per_key);
  End a(security, true, socket_pair());
  End b(security, false, socket_pair());
  for (int turn = 0; turn < 4; ++turn) {
    const bool a_is_done = a.stream.continue_tls();
    pass(a, b);
    const bool b_is_done = b.stream.continue_tls();
    pass(b, a);
    if (turn == 3) BOOST_TEST(a_is_done && b_is_done);
  }
  const size_t handshake = a.on_wire.size();
  for (int turn = 0; turn < 10'000 && a.taken + b.taken < 2 * kBytes; ++turn) {
    for (int fill = 0; fill < 8; ++fill) {
      while (a.write() || b.write()) {
      }
      pass(a, b);
      pass(b, a);
    }
    a.read();
    b.read();
  }
  BOOST_TEST(a.received == b.data);
  BOOST_TEST(b.received == a.data);
  const auto counts = records_by_key(std::span(a.on_wire).subspan(handshake));
  BOOST_TEST_EQ(std::ranges::max(counts), records_per_key);
  BOOST_TEST_EQ(counts.size(), ((kBytes / kRecordBytes) + records_per_key - 1) / records_per_key);
}

// Each message is the last with a few changes, or is new and cannot be compressed.
void messages_come_back_whole_and_repeats_cost_little(uint64_t seed) {
  std::mt19937_64 dice(seed);
  MessageCompression sender;
  MessageCompression receiver;
  std::string text;
  for (int count = 0; count < 60; ++count) {
    const bool repeats = !text.empty() && dice() % 3 != 0;
    if (!repeats) text.resize(dice() % (size_t{2} << (dice() % 16)));
    for (char& each : text) each = repeats && dice() % 100 != 0 ? each : static_cast<char>(dice());
    const Frame frame = sender.frame_of(Buffer::copy_of(text));
    BOOST_TEST(receiver.text_of(frame).text() == text);
    if (repeats && text.size() < 8000) BOOST_TEST_LT(frame.payload.size(), 40 + (text.size() / 4));
  }
}

void a_message_of_another_length_than_it_states_is_refused() {
  for (const uint64_t length : {uint64_t{999}, uint64_t{1001}, uint64_t{1}, UINT64_MAX}) {
    Frame frame = MessageCompression().frame_of(Buffer::copy_of(std::string(1000, 'a')));
    frame.header = FrameHeader::of(FrameType::message, MessageFields{length});
    BOOST_TEST_THROWS(MessageCompression().text_of(frame), PeerError);
  }
}

}  // namespace
}  // namespace zeroband

int main() try {
  for (const size_t records : {1, 5}) {
    zeroband::keys_are_updated_while_both_sockets_are_full(records);
  }
  for (uint64_t seed = 0; seed < 40; ++seed) {
    zeroband::messages_come_back_whole_and_repeats_cost_little(seed);
  }
  zeroband::a_message_of_another_length_than_it_states_is_refused();
  return boost::report_errors();
} catch (const std::exception& error) {
  std::cout << error.what() << '\n';
  return 1;
}
