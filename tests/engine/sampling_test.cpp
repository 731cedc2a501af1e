// Samplers, views of datasets, padding, mixing, mapped files and streams.

#include <fstream>
#include <numeric>
#include <set>

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/full.h>
#include <nlohmann/json.hpp>

#include <lockstep/core/file.h>
#include <lockstep/data/arrays.h>
#include <lockstep/data/splits.h>
#include <lockstep/engine/data/data_loader.h>
#include <lockstep/engine/data/dataset_views.h>
#include <lockstep/engine/data/mixing.h>
#include <lockstep/engine/data/padding.h>
#include <lockstep/handlers/checkpointer.h>

#include "support/testing.h"

namespace lockstep::testing {
namespace {

using Numbers = std::vector<int64_t>;

Numbers numbers_in(const at::Tensor& tensor) {
  const at::Tensor flat = tensor.to(at::kLong).contiguous();
  return {flat.const_data_ptr<int64_t>(), flat.const_data_ptr<int64_t>() + flat.numel()};
}

Numbers up_to(int64_t count) {
  return numbers_in(at::arange(count));
}

/// The global batches of an epoch over the numbers below `count`. It checks that one rank alone has the same.
std::vector<Numbers> global_batches(int64_t count, const DataLoaderOptions& options, int64_t epoch = 0) {
  const auto read = [&](const World& ranks) {
    DataLoaderOptions seeded_options = options;
    seeded_options.seed = 3;
    std::vector<Numbers> batches;
    for (const Batch& batch : DataLoader(ranks, TensorDataset(at::arange(count)), seeded_options).pass(epoch))
      batches.push_back(numbers_in(at::cat(ranks.all_gather(batch.inputs))));
    return batches;
  };
  const std::vector<Numbers> batches = read(world());
  EXPECT_EQ(batches, read(World::alone()));
  return batches;
}

TEST(RanksSampling, WeightsDecideHowOftenASampleIsDrawn) {
  const DataLoaderOptions options{.global_batch_size = 3000, .weights = {1, 0, 3, 4, 0}, .samples_per_epoch = 8000};
  std::vector<double> counts(5);
  for (const Numbers& batch : global_batches(5, options)) {
    for (const int64_t index : batch) ++counts[index];
  }
  EXPECT_EQ(std::reduce(counts.begin(), counts.end()), 8000);
  for (size_t index = 0; index < counts.size(); ++index)
    EXPECT_NEAR(counts[index], 1000 * options.weights[index], options.weights[index] > 0 ? 180 : 0);
  EXPECT_NE(global_batches(5, options), global_batches(5, options, 1));
  EXPECT_EQ(balancing_weights({7, 2, 7, 7, 7}), (std::vector<double>{0.25, 1, 0.25, 0.25, 0.25}));
}

TEST(RanksSampling, BatchesByLengthKeepToTheirBudgetAndGiveEachSampleOnce) {
  const Numbers lengths = numbers_in(seeded({200}, 1).add(1).mul(10));
  for (const DataLoaderOptions& options :
       {DataLoaderOptions{.shuffle = true, .lengths = lengths, .max_tokens = 64},
        DataLoaderOptions{.global_batch_size = 3, .shuffle = true, .lengths = lengths}}) {
    std::multiset<int64_t> all;
    int64_t padded = 0;
    const std::vector<Numbers> batches = global_batches(200, options);
    for (const Numbers& batch : batches) {
      const int64_t tokens =
          std::ssize(batch) * lengths[std::ranges::max(batch, {}, [&](int64_t it) { return lengths[it]; })];
      EXPECT_LE(tokens, 64);
      padded += tokens;
      all.insert(batch.begin(), batch.end());
    }
    EXPECT_EQ(Numbers(all.begin(), all.end()), up_to(200));
    EXPECT_LT(padded, std::reduce(lengths.begin(), lengths.end()) * 11 / 10);
    EXPECT_EQ(batches.size() < 45, options.max_tokens.has_value());
    const std::vector<Numbers> next = global_batches(200, options, 1);
    EXPECT_NE(std::set(batches.begin(), batches.end()), std::set(next.begin(), next.end()));
  }
}

TEST(Sampling, OptionsThatCannotWorkAreRefused) {
  const auto refuses = [](const DataLoaderOptions& options, const std::string& fragment) {
    return throws([&] { DataLoader(World::alone(), TensorDataset(at::arange(2)), options); }, {fragment});
  };
  EXPECT_TRUE(refuses({.weights = {1}}, "1 weights for 2 samples"));
  EXPECT_TRUE(refuses({.weights = {1, NAN}}, "finite"));
  EXPECT_TRUE(refuses({.weights = {2, -1}}, "not negative"));
  EXPECT_TRUE(refuses({.weights = {1, 1}, .lengths = {1, 1}}, "do not go with"));
  EXPECT_TRUE(refuses({.drop_last = true, .lengths = {1, 1}}, "drop_last"));
  EXPECT_TRUE(refuses({.lengths = {1, 9}, .max_tokens = 8}, "sample 1 has the length 9"));
  EXPECT_TRUE(refuses({.global_batch_size = 2, .lengths = {1, 1}, .max_tokens = 8}, "takes the place"));
  EXPECT_TRUE(throws([] { random_split(5, {0.5, 0.6}); }, {"add up to 1"}));
  EXPECT_TRUE(throws([] { Subset(TensorDataset(at::arange(2)), {2}); }, {"index 2"}));
}

TEST(Sampling, SplitsAreDisjointSeededAndInProportion) {
  Numbers labels(50, -1);
  for (int64_t label = 0; label < 25; ++label) labels.insert(labels.end(), {label, label});
  const auto parts = stratified_split(labels, {0.7, 0, 0.3}, 1);
  EXPECT_EQ((Numbers{std::ssize(parts[0]), std::ssize(parts[1]), std::ssize(parts[2])}), (Numbers{70, 0, 30}));
  EXPECT_EQ(std::ranges::count_if(parts[2], [](int64_t index) { return index < 50; }), 15);
  Numbers all;
  std::ranges::merge(parts[0], parts[2], std::back_inserter(all));
  EXPECT_EQ(all, up_to(100));
  EXPECT_EQ(parts, stratified_split(labels, {0.7, 0, 0.3}, 1));
  EXPECT_NE(random_split(100, {0.5, 0.5}, 1), random_split(100, {0.5, 0.5}, 2));
}

TEST(Sampling, SubsetsAndConcatenationsNest) {
  const TensorDataset first(at::arange(5), at::arange(5).neg());
  const Subset picked(first, {4, 0, 3});
  const Subset joined(ConcatDataset(picked, first), {7, 0, 3, 2});
  const Batch batch = *DataLoader(World::alone(), joined, {.global_batch_size = 9}).begin();
  EXPECT_EQ(numbers_in(batch.inputs), (Numbers{4, 4, 0, 3}));
  EXPECT_EQ(numbers_in(batch.targets), (Numbers{-4, -4, 0, -3}));
  EXPECT_EQ(numbers_in((*DataLoader(World::alone(), picked, {.global_batch_size = 9}).begin()).inputs),
            (Numbers{4, 0, 3}));
}

TEST(Sampling, PaddingGivesEachKindOfTensorItsValueAndAMask) {
  std::vector<TensorTree> samples;
  for (const int64_t length : {2, 3}) {
    samples.push_back(
        {{"ids", at::arange(length)}, {"kinds", at::full({length}, 5)}, {"labels", at::arange(length - 1)}});
  }
  const Batch batch = PadCollate{.padding = 9}(samples);
  EXPECT_EQ(numbers_in(batch.fields["ids"]), (Numbers{0, 1, 9, 0, 1, 2}));
  EXPECT_EQ(numbers_in(batch.fields["kinds"]), (Numbers{5, 5, 0, 5, 5, 5}));
  EXPECT_EQ(numbers_in(batch.fields["attention_mask"]), (Numbers{1, 1, 0, 1, 1, 1}));
  EXPECT_EQ(numbers_in(batch.targets), (Numbers{0, kIgnoredTarget, 0, 1}));

  const Batch plain = PadCollate{.mask = ""}(
      std::vector{std::pair(at::arange(1), at::full({}, 7)), std::pair(at::arange(2), at::full({}, 8))});
  EXPECT_EQ(numbers_in(plain.arguments()[1]), (Numbers{1, 0, 1, 1}));
  EXPECT_EQ(numbers_in(plain.targets), (Numbers{7, 8}));
}

TEST(Sampling, PaddingGoesToAMultipleForAllButFixedLengths) {
  std::vector<TensorTree> samples;
  for (const int64_t length : {2, 5})
    samples.push_back({{"ids", at::arange(length)}, {"place", at::full({3}, 1)}, {"labels", at::arange(length - 1)}});
  const Batch batch = PadCollate{.padding = 9, .multiple_of = 4, .fixed_length = {"place"}}(samples);
  EXPECT_EQ(numbers_in(batch.fields["ids"]), (Numbers{0, 1, 9, 9, 9, 9, 9, 9, 0, 1, 2, 3, 4, 9, 9, 9}));
  EXPECT_EQ(numbers_in(batch.fields["attention_mask"]), (Numbers{1, 1, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 0, 0, 0}));
  EXPECT_EQ(numbers_in(batch.targets), (Numbers{0, kIgnoredTarget, kIgnoredTarget, kIgnoredTarget, 0, 1, 2, 3}));
  EXPECT_EQ(numbers_in(batch.fields["place"]), (Numbers{1, 1, 1, 1, 1, 1}));
  EXPECT_TRUE(throws([&] { PadCollate{.multiple_of = 0}(samples); }, {"multiple_of must be 1 or more"}));
  EXPECT_TRUE(throws([&] { PadCollate{.fixed_length = {"plaec"}}(samples); }, {"'plaec'", "targets, ids, place"}));
}

/// Images of one value each, with some noise from their own streams. Those at 3 to 5 are skipped.
struct Shades {
  [[nodiscard]] int64_t size() const { return 11; }
  [[nodiscard]] ImageSample get(int64_t index, SampleRandom& random) const {
    if (index >= 3 && index <= 5) throw SkipSample("damaged");
    return {at::full({3, 6, 8}, 20 * index + random.below(2), at::kByte), index};
  }
};

TEST(RanksSampling, MixingGoesOverTheGlobalBatchAndPastSkippedSamples) {
  for (const MixOptions& options : {MixOptions{11, 1, 0}, MixOptions{11, 0, 1}}) {
    const DataLoaderOptions batches{.global_batch_size = 9, .workers = 2, .seed = 1};
    const DataLoader together(world(), MixedImages(Shades(), options), batches);
    const DataLoader alone(World::alone(), MixedImages(Shades(), options), batches);
    std::set<float> shares;
    for (int64_t epoch = 0; epoch < 4; ++epoch) {
      const Batch own = *together.pass(epoch).begin();
      const Batch whole = *alone.pass(epoch).begin();
      EXPECT_TRUE(close(at::cat(world().all_gather(own.inputs)), whole.inputs));
      EXPECT_TRUE(close(at::cat(world().all_gather(own.targets)), whole.targets));

      // Sample 0 is mixed with sample 8, and sample 6 with sample 2.
      EXPECT_TRUE(close(whole.targets[0][0].add(whole.targets[0][8]), at::full({}, 1.0), 1e-6));
      EXPECT_TRUE(close(whole.targets[3][6].add(whole.targets[3][2]), at::full({}, 1.0), 1e-6));
      EXPECT_TRUE(close(whole.inputs.to(at::kFloat).mean({1, 2, 3}),
                        whole.targets.mv(at::arange(11, at::kFloat).mul(20)), 1.6));
      shares.insert(whole.targets[0][0].item<float>());
    }
    EXPECT_GT(shares.size(), 2U);
  }
}

int64_t private_kibibytes() {
  std::ifstream status("/proc/self/status");
  for (std::string word; status >> word && word != "RssAnon:";) {
  }
  int64_t kibibytes = 0;
  status >> kibibytes;
  return kibibytes;
}

TEST(MappedFiles, TokensFarBeyondMemoryTakeNone) {
  const TemporaryFolder folder;
  const std::array<uint16_t, 5> start{1, 2, 60000, 4, 5};
  write_file(folder / "tokens", {reinterpret_cast<const char*>(start.data()), sizeof(start)});
  std::filesystem::resize_file(folder / "tokens", uint64_t{1} << 40U);
  const int64_t before = private_kibibytes();
  const at::Tensor tokens = map_raw(folder / "tokens", at::kUInt16);
  EXPECT_EQ(numbers_in(TokenWindows(tokens, 2).get(1).first), (Numbers{60000, 4}));
  EXPECT_EQ(numbers_in(TokenWindows(tokens, 2, 1).get(1).second), (Numbers{60000, 4}));
  EXPECT_EQ(TokenWindows(tokens.narrow(0, 0, 6), 2).size(), 2);

  int64_t count = 0;
  for (const Batch& batch :
       DataLoader(World::alone(), TokenWindows(tokens, 1 << 16), {.global_batch_size = 4, .shuffle = true})) {
    count += batch.targets.numel();
    if (count > 50'000'000) break;
  }
  EXPECT_LT(private_kibibytes() - before, 40'000);
}

TEST(MappedFiles, SafetensorsAreTheFilesOwnAndWritingLeavesItAlone) {
  const TemporaryFolder folder;
  const TensorMap saved{{"a", seeded({3, 5}, 1)}, {"b", at::arange(3).to(at::kByte)}, {"none", at::arange(0)}};
  save_safetensors(folder / "data", {.tensors = saved});
  const TensorMap mapped = map_safetensors(folder / "data").tensors;
  for (const auto& [name, tensor] : saved) EXPECT_TRUE(close(mapped.at(name), tensor));
  mapped.at("a").zero_();
  EXPECT_TRUE(close(load_safetensors(folder / "data").tensors.at("a"), saved.at("a")));
  std::filesystem::resize_file(folder / "data", 101);
  EXPECT_TRUE(throws([&] { map_safetensors(folder / "data"); }, {"cannot map", "cut short"}));
  EXPECT_TRUE(throws([&] { map_raw(folder / "data", at::kInt); }, {"101 bytes"}));
}

/// Counts on from a start that differs between ranks. Each pass is longer than the last.
struct Counter {
  int64_t value = int64_t{1000} * world().rank();
  int64_t left = 0;

  void start_pass(int64_t pass) { left = 3 + pass; }
  std::optional<int64_t> next() { return left-- > 0 ? std::optional(value++) : std::nullopt; }

  [[nodiscard]] StateDict state_dict() const {
    StateDict state;
    state.set("value", value);
    state.set("left", left);
    return state;
  }

  void load_state_dict(const StateDict& state) {
    value = state.get<int64_t>("value");
    left = state.get<int64_t>("left");
  }
};

/// Tracked state is rank 0's, so only `left` counts.
struct EndlessCounter : Counter {
  std::optional<int64_t> operator()() { return int64_t{1000} * world().rank() + left++; }
};

Numbers own_count(int64_t count) {
  return numbers_in(at::arange(count).add(1000 * world().rank()));
}

TEST(RanksStreams, EachRankGoesOnFromItsOwnPositionAndEachEpochIsAPass) {
  const TemporaryFolder folder;
  Numbers seen;
  Numbers epoch_ends;
  for (const int64_t limit : {2, 3, 5, 100}) {
    Engine<int64_t> engine(world(), [&](int64_t value) { seen.push_back(value); });
    engine.on(Event::EpochCompleted, [&] { epoch_ends.push_back(engine.state().iteration); });
    engine.attach(Checkpointer({.folder = folder.path(), .resume = true}));
    engine.run(Counter(), {.max_epochs = 3, .max_iterations = limit});
  }
  EXPECT_EQ(seen, own_count(12));
  EXPECT_EQ(epoch_ends, (Numbers{3, 7, 12}));
}

TEST(RanksStreams, AnotherRunGoesOnInTheSameStreamOrInANewOne) {
  Numbers seen;
  Engine<int64_t> engine(world(), [&](int64_t value) { seen.push_back(value); });
  Counter counter;
  engine.run(Counter(), {.max_iterations = 2});
  for (const int64_t limit : {5, 6, 9}) engine.run(counter, {.max_iterations = limit});
  EXPECT_EQ(seen, own_count(9));
}

TEST(RanksStreams, AnInterruptedRunOutlivesItsStreamAndNoTwoEnginesShareOne) {
  Numbers seen;
  Engine<int64_t> engine(world(), [&](int64_t value) { seen.push_back(value); });
  engine.on(Event::IterationCompleted.once(2), [&] { engine.interrupt(); });
  engine.run(*std::make_unique<Counter>(), {.max_iterations = 5});
  engine.run(Counter());
  EXPECT_EQ(seen, own_count(5));

  Counter shared;
  Engine<int64_t> outer(world(), [&](int64_t) { engine.run(shared); });
  EXPECT_TRUE(throws([&] { outer.run(shared); }, {"another engine is running over this stream"}));
}

TEST(Streams, ABatchThatIteratesOverItselfHasNoSamples) {
  EXPECT_EQ(Engine<nlohmann::json>([](const nlohmann::json&) {}).run(std::vector<nlohmann::json>(2, 7)).samples, 0);
}

TEST(RanksStreams, ATrackedGeneratorIsNotSkippedAgain) {
  const TemporaryFolder folder;
  Numbers seen;
  for (const int64_t limit : {4, 9}) {
    EndlessCounter counter;
    Engine<int64_t> engine(world(), [&](int64_t value) { seen.push_back(value); });
    engine.track("counter", counter);
    engine.attach(Checkpointer({.folder = folder.path(), .resume = true}));
    engine.run(counter, {.max_iterations = limit});
  }
  EXPECT_EQ(seen, own_count(9));
}

TEST(RanksStreams, AnotherRankCountIsRefusedWithoutAWayToDealThePositions) {
  if (world().size() == 1) GTEST_SKIP() << "it needs two counts";
  Engine<int64_t> together(world(), [](int64_t) {});
  together.run(Counter());
  Engine<int64_t> alone(World::alone(), [](int64_t) {});
  alone.load_state_dict(together.state_dict());
  EXPECT_TRUE(throws([&] { alone.run(Counter(), {.max_epochs = 2}); }, {"there are now 1", "load_state_dicts"}));
}

}  // namespace
}  // namespace lockstep::testing
