// Golden bytes and golden tilings. If one of these changes, releases no longer understand each
// other: docs/protocol.md says what to do instead.
//   protocol_test FILE         compares with the file
//   protocol_test FILE write   writes it
#include <boost/core/lightweight_test.hpp>
#include <boost/json/parse.hpp>
#include <boost/json/serialize.hpp>
#include <fstream>
#include <iomanip>
#include <sstream>

#include "collective/shares.h"
#include "diloco/plan.h"
#include "diloco/update_log.h"
#include "protocol/json.h"
#include "protocol/record_json.h"

namespace zeroband {
namespace {

// Gives every field, however deep, a value that is not its default and depends only on its name.
template <class T>
void fill(T& value, std::string_view name) {
  if constexpr (records::Record<T>) {
    records::for_each_field<T>([&](const char* field, auto member) { fill(value.*member, field); });
  } else if constexpr (records::List<T>) {
    fill(value.emplace_back(), name);
  } else if constexpr (records::Optional<T>) {
    fill(value.emplace(), name);
  } else if constexpr (std::is_enum_v<T>) {
    value = T{1};
  } else if constexpr (std::same_as<T, std::string>) {
    value = name;
  } else if constexpr (std::same_as<T, bool>) {
    value = true;
  } else if constexpr (std::floating_point<T>) {
    value = static_cast<T>(name.size()) + T{0.5};
  } else {
    value = static_cast<T>(name.size() + 10);
  }
}

void write_messages(std::ostream& out) {
  boost::mp11::mp_for_each<Message>([&](auto message) {
    fill(message, "");
    const std::string text = serialise(Message(message));
    BOOST_TEST_EQ(serialise(parse<Message>(text).value()), text);
    out << text << '\n';
  });
}

// A default is part of the protocol too, because writers leave it out.
void write_defaults(std::ostream& out) {
  using Records = std::tuple<Hello, Offer, Parameter, Operation, Vote, Outcome, Contributor, View,
                             IslandView, Event, Cut, Grid, Rule, Tuning, Order>;
  boost::mp11::mp_for_each<Records>([&](const auto& blank) {
    boost::json::value value;
    records::write(blank, value, records::Defaults::written);
    out << "default " << value << '\n';
  });
}

void write_bytes(std::ostream& out, std::string_view name, std::span<const std::byte> bytes) {
  out << name << ' ' << std::hex << std::setfill('0');
  for (const std::byte byte : bytes) out << std::setw(2) << static_cast<int>(byte);
  out << std::dec << '\n';
}

void write_frames(std::ostream& out) {
  Preamble preamble{.has_token = 1};
  Greeting greeting{Purpose::call, 1, 2, {3, 4}, 5, 6};
  FrameHeader reduce = FrameHeader::of(FrameType::contribution, ReduceFields{1, 2, 3, 4, 5, 6});
  FrameHeader transfer = FrameHeader::of(FrameType::updates, TransferFields{1, 0, 2, 3, 4, 5});
  reduce.length = transfer.length = 7;
  UpdateHeader update{1, 2, 0.5F, 0.75F};
  write_bytes(out, "preamble", bytes_of(preamble));
  write_bytes(out, "greeting", bytes_of(greeting));
  write_bytes(out, "reduce", bytes_of(reduce));
  write_bytes(out, "transfer", bytes_of(transfer));
  write_bytes(out, "update", bytes_of(update));
  const std::vector<float> values{1, -2, 0.3F, 0, 7.5F};
  for (const Codec* codec : codecs()) {
    std::vector<std::byte> bytes(codec->max_bytes(values.size()));
    bytes.resize(codec->encode(values, bytes.data()));
    write_bytes(out, codec->name(), bytes);
  }
  out << "digest " << digest(values, 9) << "\nballot "
      << View{.attempt = 1, .sequence = 2, .turn = 3, .salt = 4}.concurrent_ballot() << '\n';
}

// Replicas, rows and columns of one model, with a parameter that is longer than a chunk.
void write_tilings(std::ostream& out) {
  const Model model{{{"bias", {7}, 1}, {"embedding", {300, 500}}, {"weight", {6, 10}, 1}}};
  const auto halved_along = [&](size_t wanted) {
    Layout layout{2, {{0}, {1}}};
    for (uint32_t index = 0; index < model.parameters.size(); ++index) {
      const auto& shape = model.parameters[index].shape;
      const size_t along = std::min(wanted, shape.size() - 1);
      Box box{std::vector<int64_t>(shape.size()), shape};
      box.size[along] /= 2;
      layout.shards.push_back({index, box, 0});
      box.offset[along] = box.size[along];
      box.size[along] = shape[along] - box.offset[along];
      layout.shards.push_back({index, box, 1});
    }
    return layout;
  };
  const Layout replicated{
      3, {{0, 1, 2}}, {{0, {{0}, {7}}}, {1, {{0, 0}, {300, 500}}}, {2, {{0, 0}, {6, 10}}}}};
  std::map<Id, Layout> layouts;
  for (const Layout& added : {replicated, halved_along(0), halved_along(1)}) {
    layouts[identify(model, added)] = added;
    const Tiling tiling(model, layouts, identify(model, replicated), 0);
    out << "tiling " << tiling.id() << " of model " << identify(model) << '\n';
    for (const Chunk& chunk : tiling.chunks()) {
      out << "  chunk " << chunk.id << " fragment " << chunk.fragment << " owner "
          << owner_of(chunk.id, std::vector{0.5, 0.2, 0.3}) << " holders";
      for (const auto& [id, layout] : layouts) out << ' ' << tiling.holder(chunk, id);
      for (const Piece& piece : chunk.pieces) {
        const Segment first = tiling.segments(piece).front();
        out << " (" << piece.count << " of " << first.shard << " from " << first.in_parameter
            << ')';
      }
      out << '\n';
    }
  }
  out << "fragments";
  for (const uint32_t each : assign_fragments(std::vector<int64_t>{5, 9, 5, 1, 9, 4}, 3)) {
    out << ' ' << each;
  }
  out << '\n';
}

// Releases of Boost may spell one number in different ways.
std::string respelt(const std::string& line) {
  const size_t start = line.find('{');
  if (start == std::string::npos) return line;
  return line.substr(0, start) + boost::json::serialize(boost::json::parse(line.substr(start)));
}

void readers_are_tolerant() {
  BOOST_TEST(!parse<Message>(R"({"relay_offer": {"port": 1}})"));
  const auto view = std::get<View>(
      parse<Message>(
          R"({"view": {"new": [{}], "events": [{"kind": "of a later release", "text": "x"}]}})")
          .value());
  BOOST_TEST(view.events.at(0).kind == EventKind::other && view.events.at(0).text == "x");
  BOOST_TEST_THROWS(parse<Message>(R"({"view": {"serial": "one"}})"), PeerError);
  BOOST_TEST_THROWS(parse<Message>(R"({"view": {"serial": -1}})"), PeerError);
}

void versions_must_overlap() {
  const uint16_t newest = kProtocolVersions.newest;
  BOOST_TEST_EQ(rejection_of({.oldest_version = newest, .newer_versions = 9}, false), "");
  const std::string text =
      rejection_of({.oldest_version = static_cast<uint16_t>(newest + 1)}, false);
  BOOST_TEST(text.find("Upgrade zeroband-ext wherever it speaks version 7") != std::string::npos);
}

}  // namespace
}  // namespace zeroband

int main(int count, char** words) try {
  const std::vector<std::string> arguments(words + 1, words + count);
  std::stringstream made;
  zeroband::write_messages(made);
  zeroband::write_defaults(made);
  zeroband::write_frames(made);
  zeroband::write_tilings(made);
  if (arguments.size() == 2) std::ofstream(arguments[0]) << made.str();
  std::ifstream golden(arguments.at(0));
  for (std::string line, expected; std::getline(made, line); expected.clear()) {
    std::getline(golden, expected);
    BOOST_TEST_EQ(line, zeroband::respelt(expected));
  }
  BOOST_TEST_EQ(golden.peek(), EOF);
  zeroband::readers_are_tolerant();
  zeroband::versions_must_overlap();
  return boost::report_errors();
} catch (const std::exception& error) {
  std::cout << error.what() << '\n';
  return 1;
}
