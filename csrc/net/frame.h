// The fixed-size records of the wire protocol. All are little-endian.
//
// A connection opens with a Preamble each way, then TLS if there is a token, then the dialler's
// Greeting. From there it carries frames: a FrameHeader and `length` bytes.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <string>

#include "net/buffer.h"

namespace zeroband {

static_assert(std::endian::native == std::endian::little);

constexpr uint16_t kProtocolVersion = 2;
constexpr uint32_t kMaxFrameBytes = uint32_t{64} << 20;

struct Preamble {
  std::array<char, 4> magic{'Z', 'B', 'N', 'D'};
  uint16_t version = kProtocolVersion;
  uint16_t has_token = 0;
};

// Why the peer that sent this cannot be talked to; empty if it can.
std::string objection_to(const Preamble& theirs, bool has_token);

enum class Purpose : uint32_t {
  control,   // To a coordinator, or to an island that may know of one.
  channel,   // From a rank to its island's rank 0.
  exchange,  // All-reduce traffic.
  transfer,  // State for a newcomer. Apart from the rest, which may be paused meanwhile.
};

struct Greeting {
  Purpose purpose = Purpose::control;
  uint32_t from_rank = 0;
  uint32_t to_rank = 0;
  uint32_t reserved = 0;
  uint64_t from_island = 0;
  uint64_t to_island = 0;
};

enum class FrameType : uint32_t {
  ping,
  message,       // JSON.
  input,         // A rank's values, for the rank that speaks for its island.
  contribution,  // An island's values, for the chunk's owner.
  result,        // The owner's sum.
  request,       // For a chunk of state, answered by one of the next three.
  state,
  updates,
  later,
};

struct FrameHeader {
  FrameType type = FrameType::ping;
  uint32_t length = 0;
  uint32_t chunk = 0;
  uint32_t reserved = 0;
  uint64_t attempt = 0;   // In a transfer: the tiling.
  uint64_t sequence = 0;  // In a transfer: the request's serial.
  uint64_t key = 0;       // The ballot and signature; in a transfer, a state's id.
  uint64_t weight = 0;    // In a request: the round wanted.
};

static_assert(sizeof(Preamble) == 8 && sizeof(Greeting) == 32 && sizeof(FrameHeader) == 48);

// Throw PeerError on a record that no peer of this version would send.
void check(const Greeting& greeting);
void check(const FrameHeader& header);

struct Frame {
  FrameHeader header;
  Buffer payload;
};

template <class Record>
std::span<std::byte> bytes_of(Record& record) {
  return std::as_writable_bytes(std::span(&record, 1));
}

}  // namespace zeroband
