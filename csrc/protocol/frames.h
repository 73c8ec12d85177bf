// The fixed-size records of the protocol. All are little-endian.
//
// A connection opens with a Preamble each way, then TLS if there is a token, then the dialler's
// Greeting. From there it carries frames: a FrameHeader and `length` bytes.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <string>

#include "base/buffer.h"
#include "base/types.h"
#include "protocol/version.h"

namespace zeroband {

static_assert(std::endian::native == std::endian::little);

constexpr uint32_t kMaxFrameBytes = uint32_t{64} << 20;

// Every release can read the first six bytes, and so can name the version that it has met.
struct Preamble {
  std::array<char, 4> magic{'Z', 'B', 'N', 'D'};
  uint16_t oldest_version = kProtocolVersions.oldest;
  uint8_t has_token = 0;
  uint8_t newer_versions = kProtocolVersions.newest - kProtocolVersions.oldest;

  [[nodiscard]] VersionRange versions() const {
    return {oldest_version, static_cast<uint16_t>(oldest_version + newer_versions)};
  }
  // It is from zeroband, but from a release that has no version in common with this one.
  [[nodiscard]] bool incompatible() const {
    return magic == Preamble().magic && overlap_of(versions(), kProtocolVersions).empty();
  }
};

// Why the peer that sent this cannot be talked to; empty if it can.
std::string rejection_of(const Preamble& theirs, bool has_token);

// Each kind of traffic has connections of its own, so that none waits behind another.
enum class Purpose : uint32_t {
  control = 0,   // To a coordinator, or to an island that may know of one.
  channel = 1,   // From a rank to its island's rank 0.
  round = 2,     // The all-reduce of a round.
  transfer = 3,  // State for an island that is behind.
  call = 4,      // The all-reduce of a call on the global group.
  relay = 5,     // To a relay: splice me to the rank that is named, or else to your coordinator.
  park = 6,      // To a relay: I am the rank that is named, and wait for whoever asks for it.
  model = 7,     // From `zeroband export` to a rank. It carries no frames.
};

struct Greeting {
  Purpose purpose = Purpose::control;
  uint32_t from_rank = 0;
  uint32_t to_rank = 0;
  VersionRange versions = kProtocolVersions;  // As in the preamble, which TLS does not protect.
  Id from_island = 0;
  Id to_island = 0;

  // A control connection names no ranks. It has a random id in place of `from_island`, and counts
  // in `to_rank` the times that it has been dialled again.
  [[nodiscard]] Id resumption_id() const { return purpose == Purpose::control ? from_island : 0; }
  [[nodiscard]] bool is_for_relay() const {
    return purpose == Purpose::relay || purpose == Purpose::park;
  }
};

// A frame of any other type is from a newer release, and is skipped.
enum class FrameType : uint32_t {
  ping = 0,
  message = 1,       // JSON.
  input = 2,         // A rank's values, for its island's holder of the chunk.
  contribution = 3,  // An island's values, for the chunk's owner.
  result = 4,        // The owner's sum.
  request = 5,       // For a chunk of state, answered by one of the next three.
  state = 6,         // The chunk itself.
  updates = 7,       // The committed updates since the version that the requester has.
  later = 8,         // The donor cannot answer yet.
};

// Silence is judged over this many heartbeats.
constexpr int kBeatsPerTimeout = 8;

// Where an all-reduce stands in the order of all of them. See View.
struct Position {
  uint64_t attempt = 0;
  uint64_t sequence = 0;
  uint32_t turn = 0;
  auto operator<=>(const Position&) const = default;
};
ZEROBAND_RECORD(Position, attempt, sequence, turn)

// Of input, contribution and result frames.
struct ReduceFields {
  uint32_t chunk = 0;
  uint32_t turn = 0;
  uint64_t attempt = 0;
  uint64_t sequence = 0;
  Id key = 0;           // A hash of the ballot and the operation's signature.
  uint64_t weight = 0;  // The sender's, in the mean.

  [[nodiscard]] Position position() const { return {attempt, sequence, turn}; }
};

// Of a request and its reply.
struct TransferFields {
  uint32_t chunk = 0;
  uint32_t unused = 0;
  Id tiling = 0;
  uint64_t request = 0;  // A serial, which the reply repeats.
  Id version = 0;        // What the requester has of the chunk; in a reply, what it will have.
  uint64_t round = 0;    // The least that the donor must have committed.
};

struct PingFields {
  uint64_t floor = 0;       // The sender will send no frame with a lower serial.
  uint64_t timeout_ms = 0;  // The silence after which it gives the connection up; 0 if not said.
  std::array<uint64_t, 3> unused{};
};

struct MessageFields {
  uint64_t inflated_length = 0;  // If not 0, the payload continues the sender's DEFLATE stream.
  std::array<uint64_t, 4> unused{};
};

struct FrameHeader {
  FrameType type = FrameType::ping;
  uint32_t length = 0;
  std::array<uint64_t, 5> words{};  // Their meaning depends on the type.
  uint64_t serial = 0;              // On the link, and kept if the frame is sent again. 0: none.
  uint64_t acknowledged = 0;        // The serial that was last taken from this connection.

  template <class Fields>
  static FrameHeader of(FrameType type, const Fields& fields) {
    return {type, 0, std::bit_cast<decltype(words)>(fields)};
  }
  template <class Fields>
  [[nodiscard]] Fields as() const {
    return std::bit_cast<Fields>(words);
  }
  // False for pings, and for types that this release does not know.
  [[nodiscard]] bool has_reader() const {
    return type != FrameType::ping && type <= FrameType::later;
  }
};

// The payload of an `updates` frame is any number of these, each followed by `length` bytes.
struct UpdateHeader {
  uint32_t length = 0;
  uint32_t codec = 0;
  float lr = 0;
  float momentum = 0;
};

static_assert(sizeof(Preamble) == 8 && sizeof(Greeting) == 32 && sizeof(FrameHeader) == 64 &&
              sizeof(UpdateHeader) == 16);

// These throw PeerError on a record that no release would send.
void check(const Greeting& greeting, const Preamble& preamble);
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
