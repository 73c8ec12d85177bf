// Frames for a rank's data plane, in the middle of a round, a call, a download or a donation.
//
// An input is a byte that chooses the situation, and then frames, each after a byte for its link.
#include <cstring>

#include "diloco/outer_optimizer.h"
#include "fuzz.h"
#include "recording_transport.h"
#include "runtime/data_plane.h"

namespace zeroband {
namespace {

constexpr int64_t kRows = 20;
constexpr int64_t kColumns = 15;
constexpr Id kOldVersion = 10;
constexpr Id kNewVersion = 11;
constexpr Id kBallot = 77;
constexpr std::array kPurposes{Purpose::round, Purpose::call, Purpose::transfer};

enum class Situation : char { pair = '2', trio = '3', download = 'g', donation = 'o' };

// One of up to three islands of one rank. Island 1 is the target, and island 2 makes the seeds.
class Rank {
 public:
  Rank(Id island, Situation situation)
      : plane_({.profile = {.id = island, .heartbeat_timeout_ms = 1000}, .siblings = {"here"}},
               transport, transport, status_, [this](const RankMessage& told) { hear(told); }) {
    const Offer offer{{{{"weight", {kRows, kColumns}}}},
                      {1, {{0}}, {{0, {{0, 0}, {kRows, kColumns}}, 0}}}};
    mode_ = std::make_shared<OuterOptimizer>(std::make_shared<LocalModel>(offer, 0));
    std::ranges::fill(mode_->anchor().floats(), 1.0F);
    std::ranges::fill(mode_->momentum().floats(), 0.0F);
    plane_.attach(mode_, {.id = kOldVersion});
    View view{.attempt = 1, .layout_ids = {mode_->model()->layout_id}, .layouts = {offer.layout}};
    for (Id id = 1; id <= (situation == Situation::trio ? 3U : 2U); ++id) {
      view.islands.push_back({.id = id,
                              .addresses = {"there"},
                              .role = Role::active,
                              .taking_part = true,
                              .index = static_cast<int32_t>(id),
                              .layout = view.layout_ids[0],
                              .share = id == 2 ? 1.0 : 0.0});
    }
    plane_.on_directive(view);
    plane_.submit(round_);
    if (situation == Situation::download) {
      plane_.on_directive(Fetch{1, kNewVersion, 1, kOldVersion});
      return;
    }
    const RoundPlan plan{.codec_up = CodecId::int4, .codec_down = CodecId::int8, .lr = 1};
    plane_.on_directive(Start{kBallot, {1, 0, 0}, 1, 1, plan});
    if (situation == Situation::donation) {
      commit_alone(plan);
      return;
    }
    const Buffer data = Buffer::allocate(40);
    std::ranges::fill(data.floats(), 2.0F);
    plane_.submit(request_for({CallKind::all_reduce, data, DType::float32}));
    plane_.on_directive(Start{kBallot + 1, {1, 0, 1}, 1});
  }

  // Whatever has been accepted is decoded.
  void conclude() {
    transport.drain();
    const Outcome outcome{.state = {.id = kNewVersion}, .contributors = {{.weight = 1}}};
    for (const Id ballot : {kBallot + 1, kBallot}) {
      if (!done_.contains(ballot)) continue;
      Finish finish{outcome, ballot != kBallot};
      finish.outcome.ballot = ballot;
      plane_.on_directive(finish);
      if (!finish.concurrent) mode_->apply(round_.work->result().round.update.value(), {});
    }
    if (fetched_) plane_.on_directive(Adopt{outcome.state});
  }
  [[nodiscard]] bool completed() const { return fetched_ || !done_.empty(); }

  RecordingTransport transport;

 private:
  void hear(const RankMessage& told) {
    if (const auto* done = std::get_if<Done>(&told)) done_.insert(done->ballot);
    if (const auto* fetched = std::get_if<Fetched>(&told)) fetched_ = fetched->complete;
  }

  // So that the log has an update to give.
  void commit_alone(const RoundPlan& plan) {
    plane_.on_directive(Start{kBallot, {1, 0, 0}, 1, 1, plan, true});
    transport.drain();
    plane_.on_directive(Finish{{.ballot = kBallot,
                                .state = {.id = kNewVersion, .round = 1},
                                .contributors = {{.weight = 1}}}});
    done_.clear();
  }

  std::vector<float> weights_ = std::vector<float>(kRows * kColumns, 0.5F);
  Request round_{.operation = {.kind = OpKind::round, .weight = 1},
                 .input = {{{reinterpret_cast<std::byte*>(weights_.data())}}}};
  std::shared_ptr<OuterOptimizer> mode_;
  std::set<Id> done_;
  bool fetched_ = false;
  StatusCell status_;
  DataPlane plane_;
};

void pass(const RecordingTransport::Sent& frames, Id from, Rank& to) {
  for (const auto& [link, frame] : frames) {
    to.transport.receive({from, 0, link.purpose}, frame.header, frame.payload.bytes());
  }
}

// What `sender` has for island 1.
std::string seed_from(Rank& sender, Situation target) {
  std::string input{'d', static_cast<char>(target)};
  for (const auto& [link, frame] : sender.transport.drain()) {
    if (link.island != 1) continue;
    input += static_cast<char>(std::ranges::find(kPurposes, link.purpose) - kPurposes.begin());
    input.append(reinterpret_cast<const char*>(&frame.header), sizeof(frame.header));
    input += frame.payload.text();
  }
  return input;
}

}  // namespace

bool feed_data_frames(std::string_view input) {
  if (input.empty()) return false;
  Rank rank(1, static_cast<Situation>(input[0]));
  auto bytes = std::as_bytes(std::span(input)).subspan(1);
  while (bytes.size() > sizeof(FrameHeader)) {
    rank.transport.drain();
    const auto choice = static_cast<size_t>(bytes[0]);
    const LinkKey from{((choice / 3) + 2) % 4, 0, kPurposes.at(choice % 3)};
    FrameHeader header;
    std::memcpy(&header, &bytes[1], sizeof(header));
    bytes = bytes.subspan(1 + sizeof(header));
    if (header.length > bytes.size()) break;
    try {
      rank.transport.receive(from, header, bytes.first(header.length));
    } catch (const PeerError&) {
      rank.transport.break_link(from);
    }
    bytes = bytes.subspan(header.length);
  }
  rank.conclude();
  return rank.completed();
}

std::vector<std::string> data_frame_seeds() {
  Rank partner(2, Situation::pair);
  Rank owner(2, Situation::trio);
  for (const Id island : {1, 3})
    pass(Rank(island, Situation::trio).transport.drain(), island, owner);
  std::vector seeds{seed_from(partner, Situation::pair), seed_from(owner, Situation::trio)};
  // A donor answers with its log, or with the chunk itself if the log does not reach back so far.
  for (const Id have : {kOldVersion, Id{0}}) {
    Rank donor(2, Situation::donation);
    auto requests = Rank(1, Situation::download).transport.drain();
    auto fields = requests.at(0).second.header.as<TransferFields>();
    fields.version = have;
    requests[0].second.header = FrameHeader::of(FrameType::request, fields);
    pass(requests, 1, donor);
    seeds.push_back(seed_from(donor, Situation::download));
    // The whole state comes before its outer step has been taken here, so it is of the old version.
    if (have == 0) continue;
    if (!feed_data_frames(seeds.back().substr(1))) throw std::logic_error("a download is refused");
  }
  for (const std::string& seed : std::span(seeds).first(2)) {
    if (!feed_data_frames(seed.substr(1))) throw std::logic_error("a sound round is refused");
  }
  Rank newcomer(2, Situation::download);
  seeds.push_back(seed_from(newcomer, Situation::donation));
  return seeds;
}

}  // namespace zeroband
