#include <atomic>
#include <latch>
#include <map>
#include <numeric>
#include <set>
#include <thread>

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/full.h>
#include <ATen/ops/rand.h>
#include <torch/data/datasets/base.h>
#include <torch/data/datasets/map.h>
#include <torch/data/transforms/stack.h>

#include <lockstep/core/abandoned_threads.h>
#include <lockstep/core/file.h>
#include <lockstep/engine/data/data_loader.h>
#include <lockstep/engine/data/idx.h>
#include <lockstep/engine/engine.h>

#include "support/testing.h"

namespace lockstep::testing {
namespace {

using Indices = std::vector<int64_t>;

using detail::Sampler;

Indices epoch_order(const Sampler& sampler, int64_t epoch, int ranks = 1) {
  Indices order;
  for (int64_t batch = 0; batch < sampler.batch_count(); ++batch) {
    for (int rank = 0; rank < ranks; ++rank)
      std::ranges::copy(sampler.request(epoch, batch, rank, ranks).indices, std::back_inserter(order));
  }
  return order;
}

TEST(Sampler, GivesEachSampleOnceInTheSameOrderOnAnyRankCount) {
  for (const int64_t samples : {1, 2, 5, 255, 256, 257, 5000}) {
    for (const int64_t batch_size : {1, 7, 9999}) {
      const Sampler sampler{samples, batch_size, true, false, 3};
      Indices order = epoch_order(sampler, 1);
      for (const int ranks : {2, 3, 8}) EXPECT_EQ(epoch_order(sampler, 1, ranks), order);
      std::ranges::sort(order);
      EXPECT_EQ(order, epoch_order({samples, batch_size}, 0));
      EXPECT_EQ(std::pair(std::ssize(order), order.back()), std::pair(samples, samples - 1));
    }
  }
  EXPECT_EQ(epoch_order({.samples = 5, .global_batch_size = 2, .drop_last = true}, 0), (Indices{0, 1, 2, 3}));
  EXPECT_EQ(Sampler({int64_t{1} << 50U, 4, true}).request(0, int64_t{1} << 40U, 0, 1).indices.size(), 4U);
}

TEST(Sampler, FavoursNoOrder) {
  constexpr int kEpochs = 24000;
  std::map<Indices, int> counts;
  for (int epoch = 0; epoch < kEpochs; ++epoch) ++counts[epoch_order({4, 4, true}, epoch)];
  ASSERT_EQ(counts.size(), 24U);
  double chi_square = 0;
  for (const auto& [order, count] : counts) chi_square += (count - 1000.0) * (count - 1000.0) / 1000;
  EXPECT_LT(chi_square, 49.7);  // The 99.9th percentile, with 23 degrees of freedom.
}

/// All ranks' inputs of one loop over `loader`, in global order.
at::Tensor gather_epoch(DataLoader<Batch>& loader) {
  std::vector<at::Tensor> batches;
  for (const Batch& batch : loader) batches.push_back(at::cat(world().all_gather(batch.inputs)));
  return at::cat(batches);
}

TEST(RanksDataLoader, ShufflesEachEpochAnewAndRepeatably) {
  const auto epochs = [](uint64_t seed) {
    DataLoader loader(world(), TensorDataset(at::arange(25)), {.global_batch_size = 4, .shuffle = true, .seed = seed});
    EXPECT_EQ(loader.size(), 7);
    return at::cat({gather_epoch(loader), gather_epoch(loader), gather_epoch(loader)}).view({3, 25});
  };
  const at::Tensor orders = epochs(1);
  EXPECT_TRUE(close(std::get<0>(orders.sort(1)), at::arange(25).expand({3, 25})));
  EXPECT_FALSE(orders[0].equal(orders[1]) || orders[1].equal(orders[2]) || orders[0].equal(orders[2]));
  EXPECT_TRUE(close(epochs(1), orders));
  EXPECT_FALSE(epochs(2).equal(orders));

  DataLoader loader(world(), TensorDataset(at::arange(25)), {.global_batch_size = 4, .shuffle = true, .seed = 1});
  std::vector<at::Tensor> seen;
  Engine<Batch> engine(world(), [&](const Batch& batch) { seen.push_back(at::cat(world().all_gather(batch.inputs))); });
  EXPECT_EQ(engine.run(loader, {.max_epochs = 3}).samples, 75);
  EXPECT_TRUE(close(at::cat(seen), orders.flatten()));
}

struct Augmented {
  [[nodiscard]] static int64_t size() { return 13; }
  [[nodiscard]] static at::Tensor get(int64_t index, SampleRandom& random) {
    return at::rand({2}, random.generator(), at::kDouble)
        .add(random.uniform() + static_cast<double>(random.below(5) + 10 * index));
  }
};

TEST(RanksDataLoader, ASamplesStreamDependsOnlyOnSeedEpochAndIndex) {
  world().set_seed(0);
  const at::Tensor untouched = at::rand({3});
  world().set_seed(0);

  DataLoader alone(World::alone(), Augmented(), {.global_batch_size = 13});
  DataLoader shared(world(), Augmented(), {.global_batch_size = 4, .shuffle = true, .workers = 3});
  std::vector<at::Tensor> epochs;
  for (int epoch = 0; epoch < 2; ++epoch) {
    epochs.push_back(std::get<0>(gather_epoch(shared).sort(0)));
    EXPECT_TRUE(close(epochs.back(), (*alone.begin()).inputs));
  }
  EXPECT_FALSE(epochs[0].eq(epochs[1]).any().item<bool>());
  EXPECT_FALSE(epochs[0][0].frac().eq(epochs[0][1].frac()).any().item<bool>());
  EXPECT_TRUE(close(at::rand({3}), untouched));
}

struct TorchSquares : torch::data::datasets::Dataset<TorchSquares> {
  torch::data::Example<> get(size_t index) override {
    return {at::full({2}, static_cast<int64_t>(index)), at::full({}, static_cast<int64_t>(index * index))};
  }
  [[nodiscard]] std::optional<size_t> size() const override { return 5; }
};

TEST(RanksDataLoader, TakesTorchDatasetsAndGivesEmptySharesTheirShape) {
  const auto check = [](const auto& dataset) {
    DataLoader loader(world(), dataset, {.global_batch_size = 4, .workers = 1});
    EXPECT_TRUE(close(gather_epoch(loader), at::arange(5).view({5, 1}).expand({5, 2})));
    const Batch last = *loader.pass(0, 1).begin();
    EXPECT_TRUE(close(last.targets, at::full({world().rank() == 0 ? 1 : 0}, 16)));
  };
  check(TorchSquares());
  check(TorchSquares().map(torch::data::transforms::Stack<>()));
}

/// Samples from a function.
template <class Get>
struct Computed {
  int64_t count;
  Get get;

  [[nodiscard]] int64_t size() const { return count; }
};

template <class Get>
Computed<Get> computed(int64_t count, Get get) {
  return {count, std::move(get)};
}

TEST(RanksDataLoader, CollatesSamplesOfAnyType) {
  const auto letters = computed(5, [](int64_t index) { return std::string(1, static_cast<char>('a' + index)); });
  DataLoader joined(world(), letters, {.global_batch_size = 2},
                    [](const std::vector<std::string>& samples) { return detail::join(samples, ""); });
  std::vector<std::string> batches;
  for (const std::string& batch : joined) batches.push_back(detail::join(world().all_gather(batch), ""));
  EXPECT_EQ(batches, (std::vector<std::string>{"ab", "cd", "e"}));
  EXPECT_EQ(*DataLoader(World::alone(), letters, {.global_batch_size = 2}).begin(),
            (std::vector<std::string>{"a", "b"}));
}

TEST(RanksDataLoader, RefusesRanksThatDisagree) {
  if (world().size() == 1) GTEST_SKIP() << "one rank cannot differ from itself";
  EXPECT_TRUE(throws([] { DataLoader(world(), TensorDataset(at::arange(world().rank() == 1 ? 9 : 10)), {}); },
                     {"rank 1's DataLoader has 9 samples", "10 samples"}));
}

TEST(DataLoader, WorkersRunTogetherAndOnlySoFarAhead) {
  std::atomic<int64_t> taken = 0;
  std::atomic<int64_t> furthest_ahead = 0;
  std::latch all_busy(3);
  const auto dataset = computed(200, [&](int64_t index) {
    if (index < 3) all_busy.arrive_and_wait();
    for (int64_t seen = furthest_ahead;
         index - taken > seen && !furthest_ahead.compare_exchange_weak(seen, index - taken);) {
    }
    return index;
  });
  for (const Indices& batch : DataLoader(world(), dataset, {.workers = 3, .prefetch = 2})) {
    EXPECT_EQ(batch.front(), taken++);
    if (taken == 1) std::this_thread::sleep_for(Seconds(0.05));
  }
  EXPECT_EQ(taken, 200);
  EXPECT_LE(furthest_ahead, 6);
}

TEST(DataLoader, AWorkersErrorArrivesInOrderWithItsSampleAndTheThreadsEnd) {
  const auto alive = std::make_shared<int>();
  for (const int workers : {0, 4}) {
    const auto dataset =
        computed(100, [alive](int64_t index) { return index == 17 ? throw std::runtime_error("bad JPEG") : index; });
    Engine<Indices> engine([](const Indices& /*batch*/) {});
    EXPECT_TRUE(throws([&] { engine.run(DataLoader(world(), dataset, {.global_batch_size = 4, .workers = workers})); },
                       {"sample 17", "bad JPEG"}));
    EXPECT_EQ(engine.state().iteration, 4);
    EXPECT_EQ(alive.use_count(), 2);  // Each worker holds the dataset for as long as it lives.
  }
}

TEST(DataLoader, AStuckWorkerTimesOut) {
  const auto release = std::make_shared<std::latch>(1);
  detail::Prefetcher prefetcher([release](int64_t /*number*/) { return release->wait(), std::make_shared<int>(); }, 0,
                                1, {1, 1, Seconds(0.1)});
  EXPECT_TRUE(throws([&] { prefetcher.next(); }, {"did not deliver batch 0"}));
  release->count_down();
}

TEST(Prefetcher, WithoutWorkersAbandonsNoThreadWhateverItsTimeout) {
  const bool before = detail::has_abandoned_threads.exchange(false);
  EXPECT_NE(detail::Prefetcher([](int64_t) { return std::make_shared<int>(); }, 0, 1, {.workers = 0}).next(), nullptr);
  EXPECT_FALSE(detail::has_abandoned_threads.exchange(before));
}

TEST(DataLoader, EachLoopInPiecesIsTheNextEpoch) {
  const DataLoader loader(world(), TensorDataset(at::arange(20)), {.global_batch_size = 20, .shuffle = true});
  for (const int64_t epoch : {0, 1}) {
    at::Tensor seen;
    for (const Pieces<Batch>& pieces : loader.in_pieces()) pieces.for_each([&](const Batch& it) { seen = it.inputs; });
    EXPECT_TRUE(close(seen, (*loader.pass(epoch).begin()).inputs)) << epoch;
  }
}

TEST(SampleCount, APairCountsItsSecondMemberIfTheFirstHasNoTensor) {
  EXPECT_EQ(sample_count(std::pair(std::vector<std::string>{"a", "b"}, at::arange(2))), 2);
  EXPECT_EQ(sample_count(std::pair(at::arange(0), at::arange(3))), 0);
}

TEST(DataLoader, RefusesMistakes) {
  const TensorDataset five(at::arange(5));
  EXPECT_TRUE(throws([&] { DataLoader(world(), five, {.global_batch_size = 0}); }, {"global_batch_size"}));
  EXPECT_TRUE(throws([&] { DataLoader(world(), five, {.workers = -1}); }, {"workers"}));
  EXPECT_TRUE(throws([&] { DataLoader(world(), five, {.global_batch_size = 6, .drop_last = true}); },
                     {"no batch", "5 samples"}));
  EXPECT_TRUE(throws([] { TensorDataset(at::arange(5), at::arange(4)); }, {"int64[5] and int64[4]"}));
  const auto ragged = computed(2, [](int64_t index) { return at::arange(index + 1); });
  EXPECT_TRUE(throws([&] { DataLoader(world(), ragged, {.global_batch_size = 2}).begin(); },
                     {"samples 0, 1", "int64[1] and int64[2]", "collate"}));
}

TEST(Idx, ReadsBigEndianTypes) {
  using namespace std::string_literals;
  const TemporaryFolder folder;
  write_file(folder / "shorts", "\0\0\x0B\2\0\0\0\1\0\0\0\2\1\2\xFF\xFE"s);
  EXPECT_TRUE(close(read_idx(folder / "shorts"), at::tensor({258, -2}, at::kShort).view({1, 2})));
  write_file(folder / "floats", "\0\0\x0D\1\0\0\0\1\x3F\xC0\0\0"s);
  EXPECT_TRUE(close(read_idx(folder / "floats"), at::full({1}, 1.5F)));
}

TEST(DataLoader, ANewRunSeesTheNextShuffleUnlessRunsRepeat) {
  const DataLoader loader(world(), TensorDataset(at::arange(50)), {.global_batch_size = 50, .shuffle = true});
  Engine<Batch, at::Tensor> engine([](const Batch& batch) { return batch.inputs; });
  for (const int64_t pass : {0, 1, 2})
    EXPECT_TRUE(close(*engine.run(loader).output, (*loader.pass(pass).begin()).inputs));
  engine.repeat_runs();
  EXPECT_TRUE(close(*engine.run(loader, {.max_iterations = 1}).output, (*loader.pass(0).begin()).inputs));
  EXPECT_FALSE(engine.run(loader, {.max_iterations = 3}).resumed);
}

}  // namespace
}  // namespace lockstep::testing
