// The all-reduce of a round, with codecs whose encodings vary in length and differ by direction;
// the writing of a call's result; and the digest.
#include <boost/core/lightweight_test.hpp>
#include <cstring>
#include <list>

#include "base/shared_loop.h"
#include "base/worker_pool.h"
#include "collective/all_reduce.h"
#include "collective/call_reduction.h"
#include "diloco/gradient_mean.h"
#include "diloco/round_reduction.h"
#include "kernels/digest.h"
#include "recording_transport.h"

namespace zeroband {
namespace {

constexpr int64_t kValues = 30 * kChunkValues / 2;

// A count, and then the position and value of each that is not zero.
class SparseCodec final : public Codec {
 public:
  [[nodiscard]] CodecId id() const override { return CodecId{200}; }
  [[nodiscard]] std::string_view name() const override { return "sparse"; }
  [[nodiscard]] size_t max_bytes(size_t count) const override { return 4 + (8 * count); }
  [[nodiscard]] std::optional<size_t> measure(std::span<const std::byte> in,
                                              size_t count) const override {
    if (in.size() < 4 || word(in.data(), 0) > count) return std::nullopt;
    const size_t length = max_bytes(word(in.data(), 0));
    return length <= in.size() ? std::optional(length) : std::nullopt;
  }
  size_t encode(std::span<const float> values, std::byte* out) const override {
    std::vector<uint32_t> words{0};
    for (uint32_t i = 0; i < values.size(); ++i) {
      if (values[i] == 0) continue;
      words.insert(words.end(), {i, bits_of(values[i])});
      ++words[0];
    }
    std::memcpy(out, words.data(), 4 * words.size());
    return 4 * words.size();
  }
  size_t decode(const std::byte* in, std::span<float> values) const override {
    std::ranges::fill(values, 0.0F);
    return decode_add(in, 1, values);
  }
  size_t decode_add(const std::byte* in, float factor, std::span<float> sum) const override {
    for (size_t i = 0; i < word(in, 0); ++i) {
      sum[word(in, 1 + (2 * i))] += factor * float_of(word(in, 2 + (2 * i)));
    }
    return max_bytes(word(in, 0));
  }

 private:
  static uint32_t word(const std::byte* in, size_t index) {
    uint32_t value = 0;
    std::memcpy(&value, in + (4 * index), 4);
    return value;
  }
};

// One value in 50 is a small whole number, at other places for each island.
float value_of(Id island, size_t position) {
  const uint64_t dice = mix(island, position);
  return dice % 50 == 0 ? static_cast<float>(1 + (dice / 50 % 7)) : 0;
}

// Weights of 1, 1, 2 and 4 keep every mean of two or four islands exact.
uint64_t weight_of(Id island) { return island <= 2 ? 1 : 2 * (island - 2); }

struct Island {
  Island(Id own, size_t islands, RoundReduction::Codecs codecs) : id(own) {
    // Two parameters, so that some chunks have two pieces.
    const Offer offer{{{{"a", {1000}}, {"b", {kValues - 1000}}}},
                      {1, {{0}}, {{0, {{0}, {1000}}, 0}, {1, {{0}, {kValues - 1000}}, 0}}}};
    const auto model = std::make_shared<LocalModel>(offer, 0);
    for (size_t i = 0; i < values.size(); ++i) values[i] = value_of(id, i);
    auto* bytes = reinterpret_cast<std::byte*>(values.data());
    reduction = std::make_shared<RoundReduction>(
        std::make_shared<GradientMean>(model),
        std::make_shared<Tiling>(offer.model, std::map{std::pair(model->layout_id, offer.layout)},
                                 model->layout_id, 0),
        RoundPlan(), codecs, ShardArrays{{bytes}, {bytes + 4000}}, 1.0F, pool);
    Attempt attempt{.self = id - 1, .weight = weight_of(id)};
    for (Id each = 1; each <= islands; ++each) {
      attempt.participants.push_back({each, model->layout_id, 1});
      attempt.shares.push_back(1.0 / static_cast<double>(islands));
    }
    all_reduce.emplace(RankContext{transport, transport, pool, id, 0}, reduction, attempt,
                       [this](Summary) { complete = true; });
    transport.listen({[this](const LinkKey& from, const FrameHeader& header) {
                        return Reception{Reception::Kind::read,
                                         all_reduce->buffer_for(from, header)};
                      },
                      [this](const LinkKey& from, Frame frame) {
                        all_reduce->on_frame(from, std::move(frame));
                      }});
    all_reduce->start();
  }

  Id id;
  std::vector<float> values = std::vector<float>(kValues);
  BufferPool pool;
  RecordingTransport transport;
  std::shared_ptr<RoundReduction> reduction;
  std::optional<AllReduce> all_reduce;
  bool complete = false;
};

size_t count_wrong(const Island& island, size_t islands, const Codec& down) {
  size_t wrong = 0;
  const std::vector<Buffer> results = island.all_reduce->results();
  for (size_t chunk = 0; chunk < results.size(); ++chunk) {
    const std::byte* next = results[chunk].data();
    for (const Piece& piece : island.reduction->all_chunks()[chunk].pieces) {
      std::vector<float> mean(piece.count);
      next += down.decode(next, mean);
      const Segment segment = island.reduction->tiling()->segments(piece).at(0);
      for (size_t i = 0; i < mean.size(); ++i) {
        float sum = 0;
        for (Id each = 1; each <= islands; ++each) {
          const size_t position = (size_t{1000} * segment.shard) + segment.in_shard + i;
          sum += static_cast<float>(weight_of(each)) * value_of(each, position);
        }
        wrong += mean[i] == sum / (islands == 2 ? 2.0F : 8.0F) ? 0 : 1;
      }
    }
    BOOST_TEST(next == results[chunk].data() + results[chunk].size());
  }
  return wrong;
}

void the_mean_is_right_and_only_its_bytes_travel(size_t count, RoundReduction::Codecs codecs) {
  std::list<Island> islands;
  for (Id id = 1; id <= count; ++id) islands.emplace_back(id, count, codecs);
  size_t bytes_up = 0;
  for (int hop = 0; hop < 3; ++hop) {
    for (Island& from : islands) {
      for (const auto& [link, frame] : from.transport.drain()) {
        if (frame.header.type == FrameType::contribution) bytes_up += frame.payload.size();
        std::ranges::find(islands, link.island, &Island::id)
            ->transport.receive({from.id, 0}, frame.header, frame.payload.bytes());
      }
    }
  }
  for (const Island& island : islands) {
    BOOST_TEST(island.complete);
    BOOST_TEST_EQ(count_wrong(island, count, codecs.down), 0U);
  }
  BOOST_TEST_LT(bytes_up, count * kValues / 5);
}

void a_frame_that_is_cut_short_is_refused(RoundReduction::Codecs codecs) {
  Island sender(1, 2, codecs);
  const Island receiver(2, 2, codecs);
  Frame frame = sender.transport.drain().at(0).second;
  frame.header.length -= 8;
  const auto payload = frame.payload.bytes().first(frame.header.length);
  BOOST_TEST_THROWS(receiver.transport.receive({1, 0}, frame.header, payload), PeerError);
}

// Counts the chunks that are encoded while the link takes none.
void encoding_stays_within_a_window(const Codec& codec) {
  Island island(1, 2, {codec, codec});
  island.transport.run_tasks();
  std::ranges::fill(island.values, 0.0F);
  const auto sent = island.transport.drain();
  const auto early =
      std::ranges::count_if(sent, [](const auto& each) { return each.second.payload.size() > 8; });
  BOOST_TEST(sent.size() >= 15 && early > 0 && early <= 8);
}

// Island 1 of two holds ones. Two copies of the other's frame are read at once, and the slower one
// ends in bytes that its sender has changed since the commit.
void a_late_copy_of_a_frame_leaves_a_deferred_sum_alone(size_t faster) {
  BufferPool pool;
  RecordingTransport transport;
  const Call call{.kind = CallKind::all_reduce,
                  .data = Buffer::allocate(400),
                  .dtype = DType::float32,
                  .average = true};
  std::ranges::fill(call.data.floats(), 1.0F);
  const auto reduction = std::make_shared<CallReduction>(call, nullptr, 1, pool);
  bool complete = false;
  AllReduce all_reduce({transport, transport, pool, 1, 0}, reduction,
                       {.participants = {{1, 0, 1}, {2, 0, 3}}, .shares = {0.5, 0.5}, .weight = 1},
                       [&](Summary) { complete = true; });
  all_reduce.start();
  auto header = FrameHeader::of(FrameType::contribution, ReduceFields{.weight = 3});
  header.length = 400;
  const std::array copies{all_reduce.buffer_for({2, 0}, header),
                          all_reduce.buffer_for({2, 0}, header)};
  std::ranges::fill(copies.at(faster).floats(), 7.0F);
  all_reduce.on_frame({2, 0}, {header, copies.at(faster)});
  std::ranges::fill(copies.at(1 - faster).floats(), 2.0F);
  BOOST_TEST(complete);
  BOOST_TEST_EQ(transport.drain().size(), 1U);
  BOOST_TEST_EQ(std::ranges::count(call.data.floats(), 1.0F), 100);
  reduction->apply_sums(all_reduce.deferred_sums(), transport);
  BOOST_TEST_EQ(std::ranges::count(call.data.floats(), 2.0F), 100);
}

// Seals are kept in checkpoints, so the digest must stay this function.
uint64_t plain_digest(std::span<const float> values, uint64_t position) {
  uint64_t sum = 0;
  for (const float value : values) {
    uint32_t hash = bits_of(value) ^ (static_cast<uint32_t>(position++) * 0x9e3779b1);
    hash = (hash ^ (hash >> 16)) * 0x7feb352d;
    hash = (hash ^ (hash >> 15)) * 0x846ca68b;
    sum += hash ^ (hash >> 16);
  }
  return sum;
}

void the_digest_is_a_plain_sum_of_hashes() {
  std::vector<float> values(300'001);
  for (size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>(mix(0, i));
  for (const size_t count : {0, 1, 31, 32, 33, 65'535, 65'536, 65'537, 300'001}) {
    const auto part = std::span(values).last(count);
    for (const uint64_t position : {uint64_t{0}, uint64_t{0xfffffff0}, mix(0, 1)}) {
      BOOST_TEST_EQ(digest(part, position), plain_digest(part, position));
    }
  }
}

void a_shared_loop_takes_each_index_once(Executor& executor) {
  for (size_t count = 0; count < 100; ++count) {
    std::vector<int> taken(count);
    run_shared_loop(executor, count, [&](size_t index) {
      std::this_thread::yield();
      ++taken.at(index);
    });
    BOOST_TEST(taken == std::vector(count, 1));
  }
  const auto fail = [](size_t index) { std::ignore = std::vector<int>(5).at(index); };
  BOOST_TEST_THROWS(run_shared_loop(executor, 9, fail), std::out_of_range);
}

}  // namespace
}  // namespace zeroband

int main() try {
  using namespace zeroband;
  const SparseCodec sparse;
  for (const size_t islands : {2, 4}) {
    the_mean_is_right_and_only_its_bytes_travel(islands, {sparse, sparse});
    the_mean_is_right_and_only_its_bytes_travel(islands, {sparse, codec_of(CodecId::fp32)});
  }
  a_frame_that_is_cut_short_is_refused({sparse, sparse});
  encoding_stays_within_a_window(sparse);
  for (const size_t faster : {0, 1}) a_late_copy_of_a_frame_leaves_a_deferred_sum_alone(faster);
  WorkerPool workers(3, [](const Executor::Task& /*done*/) {});
  a_shared_loop_takes_each_index_once(workers);
  RecordingTransport late_workers;
  a_shared_loop_takes_each_index_once(late_workers);
  late_workers.run_tasks();
  the_digest_is_a_plain_sum_of_hashes();
  return boost::report_errors();
} catch (const std::exception& error) {
  std::cout << error.what() << '\n';
  return 1;
}
