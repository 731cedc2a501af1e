#include <cmath>
#include <numeric>
#include <set>
#include <thread>

#include <ATen/ops/arange.h>
#include <ATen/ops/full.h>
#include <ATen/ops/rand.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>
#include <c10/core/InferenceMode.h>

#include <lockstep/core/file.h>
#include <lockstep/distributed/collectives/gate.h>

#include "support/testing.h"

namespace lockstep::testing {
namespace {

using enum ReduceOp;

constexpr std::array kTypes{at::kFloat, at::kDouble, at::kHalf, at::kBFloat16, at::kLong,
                            at::kInt,   at::kShort,  at::kChar, at::kByte};

constexpr int64_t kAttached = detail::Attachment::kMostBytes;

/// Lengths on both sides of what travels with a call, of one part, and of a shared-memory slot.
constexpr std::array<int64_t, 7> kLengths{0, 1, kAttached / 4, kAttached / 4 + 1, 1025, 65537, 300001};

/// Small whole numbers, whose sums and products every type holds exactly.
at::Tensor values_of(int rank, at::IntArrayRef shape, at::ScalarType type = at::kFloat) {
  return seeded(shape, rank + 1).add(1).mul(2).floor().to(type);
}

at::Tensor own_values(at::IntArrayRef shape, at::ScalarType type = at::kFloat) {
  return values_of(world().rank(), shape, type);
}

at::Tensor expected_reduction(ReduceOp op, at::IntArrayRef shape, at::ScalarType type = at::kFloat) {
  std::vector<at::Tensor> all(world().size());
  for (int rank = 0; rank < world().size(); ++rank) all[rank] = values_of(rank, shape, at::kDouble);
  const at::Tensor stacked = at::stack(all);
  const at::Tensor result = op == Sum    ? stacked.sum(0)
                            : op == Mean ? stacked.mean(0)
                            : op == Min  ? stacked.amin(0)
                            : op == Max  ? stacked.amax(0)
                                         : stacked.prod(0);
  return result.to(type);
}

/// A mean over several nodes is rounded once on each.
double tolerance_of(ReduceOp op, at::ScalarType type) {
  if (op != Mean || world().node_count() == 1) return 0;
  return type == at::kHalf || type == at::kBFloat16 ? 0.02 : 1e-6;
}

TEST(RanksWorld, KnowsItsPlace) {
  std::vector<int> ranks(world().size());
  std::iota(ranks.begin(), ranks.end(), 0);
  EXPECT_EQ(world().all_gather(world().rank()), ranks);
  const std::vector<int> nodes = world().all_gather(world().node());
  EXPECT_EQ(world().local_size(), std::ranges::count(nodes, world().node()));
  EXPECT_EQ(world().local_rank(), std::count(nodes.begin(), nodes.begin() + world().rank(), world().node()));
  EXPECT_EQ(world().node_count(), std::ranges::max(nodes) + 1);
  EXPECT_EQ(world().device(), at::kCPU);
}

TEST(RanksCollectives, AllReduceCombinesAllocatedTensors) {
  for (const at::ScalarType type : {at::kFloat, at::kBFloat16, at::kLong}) {
    for (const int64_t length : kLengths) {
      const at::Tensor tensor = world().allocate({length}, type);
      EXPECT_TRUE(close(tensor, at::zeros({length}, type)));
      for (const ReduceOp op : {Sum, Max}) {
        world().all_reduce(tensor.copy_(own_values({length}, type)), op);
        EXPECT_TRUE(close(tensor, expected_reduction(op, {length}, type)));
      }
    }
  }
  EXPECT_TRUE(throws([] { static_cast<void>(world().allocate({3, -1})); }, {"float32[3, -1]", "negative"}));
  EXPECT_TRUE(throws([] { static_cast<void>(world().allocate({INT64_MAX})); }, {"too large"}));
}

TEST(RanksCollectives, AllReduceTakesAnyMixOfAllocatedAndOtherTensors) {
  constexpr int64_t kLength = 3001;
  const int rank = world().rank();
  const at::Tensor first = world().allocate({2 * kLength});
  const at::Tensor second = world().allocate({kLength});
  const at::Tensor of_subgroup = world().split(rank % 2).allocate({kLength});
  const at::Tensor start = first.narrow(0, 0, kLength);
  for (const at::Tensor& tensor : {first.narrow(0, rank * int64_t{3}, kLength), first.slice(0, 0, {}, 2),
                                   rank == 1 ? second : start, rank == 0 ? at::zeros({kLength}) : start, of_subgroup}) {
    first.zero_();
    world().all_reduce_async(tensor.copy_(own_values({kLength}))).get();
    EXPECT_TRUE(close(tensor, expected_reduction(Sum, {kLength})));
    tensor.zero_();
    EXPECT_FALSE(first.any().item<bool>()) << "something outside the tensor was written";
  }
}

TEST(RanksWorld, OneSeedGivesEachRankItsOwnRepeatableStream) {
  const auto draw = [](uint64_t seed) {
    world().set_seed(seed);
    return world().all_gather(at::rand({}, at::kDouble).item<double>());
  };
  const std::vector<double> first = draw(5);
  EXPECT_EQ(std::set(first.begin(), first.end()).size(), first.size());
  EXPECT_EQ(first.front() * 2 - 1, seeded({}, 5, at::kDouble).item<double>());
  EXPECT_EQ(draw(5), first);
  EXPECT_NE(draw(0), first);
}

TEST(RanksAllReduce, EveryTypeAndOperation) {
  for (const at::ScalarType type : kTypes) {
    for (const ReduceOp op : {Sum, Mean, Min, Max, Product}) {
      if (op == Mean && !at::isFloatingType(type)) continue;
      for (const int64_t length : {3, 5000}) {
        const at::Tensor tensor = own_values({length}, type);
        world().all_reduce(tensor, op);
        EXPECT_TRUE(close(tensor, expected_reduction(op, {length}, type), tolerance_of(op, type))) << to_string(op);
      }
    }
  }
}

TEST(RanksAllReduce, EveryLength) {
  for (const int64_t length : kLengths) {
    const at::Tensor tensor = own_values({length});
    world().all_reduce(tensor);
    EXPECT_TRUE(close(tensor, expected_reduction(Sum, {length})));
  }
  const at::Tensor large = at::arange(int64_t{9} << 20U, at::kInt).add(world().rank());  // Too much to stage at once.
  world().all_reduce(large, Max);
  EXPECT_TRUE(close(large, at::arange(large.numel(), at::kInt).add(last_rank())));
}

TEST(RanksAllReduce, AnyStridesEvenIfTheyDifferBetweenRanks) {
  const at::Tensor storage = at::zeros({40, 60});
  const at::Tensor view =
      (world().rank() % 2 == 0 ? storage.slice(1, 0, 60, 2) : storage.view({60, 40}).slice(0, 30).t());
  view.copy_(own_values({40, 30}));
  world().all_reduce(view);
  EXPECT_TRUE(close(view, expected_reduction(Sum, {40, 30})));
  EXPECT_EQ(storage.sum().item<float>(), view.sum().item<float>());
}

/// Those of each node are added first, if they share memory.
at::Tensor sum_in_rank_order(int64_t length) {
  const std::vector<int> nodes = world().all_gather(world().uses_shared_memory() ? world().node() : 0);
  at::Tensor sum = at::zeros({length});
  for (int node = 0; node < world().node_count(); ++node) {
    at::Tensor of_node = at::zeros({length});
    for (int rank = 0; rank < world().size(); ++rank) {
      if (nodes[rank] == node) of_node += seeded({length}, rank);
    }
    sum += of_node;
  }
  return sum;
}

TEST(RanksAllReduce, GivesAllRanksTheSameBitsEachTimeAndByOptionThoseOfRankOrder) {
  const bool is_ordered = world().is_rank_ordered() || (world().uses_shared_memory() && world().node_count() == 1);
  for (const int64_t length : {20, 99, 9999, 300001}) {
    const at::Tensor tensor = seeded({length}, world().rank());
    const at::Tensor again = tensor.clone();
    const at::Tensor rows = world().reduce_scatter(tensor);
    world().all_reduce(tensor);
    world().all_reduce_async(again).get();
    const at::Tensor expected = sum_in_rank_order(length);
    const bool skips_the_nodes = length <= kAttached / 4 && world().node_count() > 1;
    EXPECT_TRUE(close(tensor, expected, is_ordered && !skips_the_nodes ? 0 : 1e-6 * world().size()));
    EXPECT_TRUE(close(rows, own_rows(expected), is_ordered ? 0 : 1e-6 * world().size()));
    EXPECT_TRUE(close(tensor, again));
    EXPECT_TRUE(close(tensor, world().all_gather(tensor).back()));
  }
}

TEST(RanksAllReduce, SixteenBitFloatsAreSummedInFloat32AndNanSpreads) {
  for (const int64_t length : {3, 5000}) {
    // Adding 1 to 256 changes no bfloat16, so rounding after each rank would lose every one.
    const at::Tensor tensor = at::full({length}, world().rank() == 0 ? 256 : 1, at::kBFloat16);
    world().all_reduce(tensor);
    const bool rounds_on_each_node = world().uses_shared_memory() && world().node_count() > 1;
    EXPECT_TRUE(close(tensor, at::full({length}, 256 + last_rank(), at::kBFloat16), rounds_on_each_node ? 2 : 0));
    for (const ReduceOp op : {Sum, Min, Max}) {
      for (const int holder : {0, last_rank()}) {
        const at::Tensor values = at::full({length}, world().rank() == holder ? NAN : 1.0F);
        world().all_reduce(values, op);
        EXPECT_TRUE(values.isnan().all().item<bool>());
      }
    }
  }
}

TEST(RanksAllReduce, ExtremeValues) {
  for (const ReduceOp op : {Min, Max}) {
    for (const int holder : {0, last_rank()})
      EXPECT_TRUE(std::isnan(world().all_reduce(world().rank() == holder ? NAN : 1.0, op)));
  }
  const at::Tensor near_overflow = at::full({500}, 60000, at::kHalf);
  world().all_reduce(near_overflow, Mean);
  EXPECT_TRUE(close(near_overflow, at::full({500}, 60000, at::kHalf), world().node_count() == 1 ? 0 : 64));

  constexpr int64_t kOdd = (int64_t{1} << 60U) + 1;
  EXPECT_EQ(world().all_reduce(kOdd), kOdd * world().size());
  EXPECT_EQ(world().all_reduce(world().rank() == 0 ? UINT64_MAX : uint64_t{1}, Max), UINT64_MAX);
  const at::Tensor flags = at::arange(2).eq(0).logical_or(at::full({2}, world().rank() == 0, at::kBool));
  world().all_reduce(flags, Product);
  EXPECT_EQ(flags.sum().item<int>(), world().size() == 1 ? 2 : 1);
}

TEST(RanksAllReduce, WorksOnParametersAndInferenceTensors) {
  const at::Tensor parameter = own_values({4, 3}).t().requires_grad_();
  world().all_reduce_async(parameter).get();
  EXPECT_TRUE(close(parameter, expected_reduction(Sum, {4, 3}).t()));
  const c10::InferenceMode mode;
  const at::Tensor inferred = own_values({4, 3}).t();
  world().all_reduce_async(inferred).get();
  EXPECT_TRUE(close(inferred, expected_reduction(Sum, {4, 3}).t()));
}

TEST(RanksBroadcast, FromEveryRoot) {
  for (int root = 0; root < world().size(); ++root) {
    for (const int64_t length : kLengths) {
      const at::Tensor tensor = own_values({length, 2}, at::kHalf).t();
      world().broadcast(tensor, root);
      EXPECT_TRUE(close(tensor, values_of(root, {length, 2}, at::kHalf).t()));
    }
  }
}

TEST(RanksReduce, ChangesOnlyTheRoot) {
  for (const int64_t length : kLengths) {
    const at::Tensor tensor = own_values({length}, at::kDouble);
    world().reduce(tensor, Mean, last_rank());
    EXPECT_TRUE(close(tensor,
                      world().rank() == last_rank() ? expected_reduction(Mean, {length}, at::kDouble)
                                                    : own_values({length}, at::kDouble),
                      tolerance_of(Mean, at::kDouble)));
  }
}

TEST(RanksReduceScatter, DividesTheRowsAsTensorSplitDoes) {
  for (const std::vector<int64_t>& shape :
       std::vector<std::vector<int64_t>>{{0}, {1}, {7, 3}, {5, 0}, {2, 70001}, {300001}}) {
    const at::Tensor tensor = own_values(shape, at::kInt);
    EXPECT_TRUE(close(world().reduce_scatter(tensor), own_rows(expected_reduction(Sum, shape, at::kInt))));
    EXPECT_TRUE(close(tensor, own_values(shape, at::kInt)));
  }
}

TEST(RanksGather, TakesUnequalLengths) {
  for (const int64_t length : kLengths) {
    const auto tensor_of = [&](int rank) {
      return values_of(rank, {2, rank == 1 ? 0 : length + rank}, at::kBFloat16).t();
    };
    const std::vector<at::Tensor> all = world().all_gather(tensor_of(world().rank()));
    const std::vector<at::Tensor> at_root = world().gather(tensor_of(world().rank()), last_rank());
    ASSERT_EQ(std::ssize(all), world().size());
    ASSERT_EQ(std::ssize(at_root), world().rank() == last_rank() ? world().size() : 0);
    for (int rank = 0; rank < std::ssize(all); ++rank) EXPECT_TRUE(close(all[rank], tensor_of(rank)));
    for (int rank = 0; rank < std::ssize(at_root); ++rank) EXPECT_TRUE(close(at_root[rank], tensor_of(rank)));
  }
  EXPECT_TRUE(close(world().all_gather(own_values({})).back(), values_of(last_rank(), {})));
}

TEST(RanksScatter, GivesEachRankItsTensor) {
  for (const int64_t length : kLengths) {
    std::vector<at::Tensor> inputs;
    for (int rank = 0; world().rank() == last_rank() && rank < world().size(); ++rank)
      inputs.push_back(values_of(rank, {length, 2}).t());
    const at::Tensor output = at::zeros({length, 2}).t();
    world().scatter(output, inputs, last_rank());
    EXPECT_TRUE(close(output, own_values({length, 2}).t()));
  }
}

TEST(RanksScalars, NumbersAndStrings) {
  EXPECT_EQ(world().all_reduce(world().rank() + 1), world().size() * (world().size() + 1) / 2);
  EXPECT_EQ(world().all_reduce(static_cast<float>(world().rank()), Mean), static_cast<float>(last_rank()) / 2);
  EXPECT_TRUE(world().all_reduce(world().rank() == last_rank(), Max));
  EXPECT_EQ(world().broadcast(world().rank() + 0.1, last_rank()), last_rank() + 0.1);

  for (const int64_t length : std::array<int64_t, 4>{0, kAttached - 8, kAttached - 7, 300000}) {
    const auto text_of = [&](int rank) {
      return rank == 1 ? "" : std::string(length, static_cast<char>(rank)) + std::string(rank, 'x');
    };
    const std::vector<std::string> all = world().all_gather(text_of(world().rank()));
    for (int rank = 0; rank < world().size(); ++rank) EXPECT_TRUE(all.at(rank) == text_of(rank));
    EXPECT_TRUE(world().broadcast(text_of(world().rank()), last_rank()) == text_of(last_rank()));
  }
}

TEST(RanksAsync, KeepsTheOrderOfCallsAmongBlockingOnes) {
  const at::Tensor summed = own_values({70000});
  const at::Tensor sent = own_values({9});
  const at::Tensor reduced = own_values({9});
  const at::Tensor received = at::zeros({9});
  std::vector<at::Tensor> inputs(world().rank() == 0 ? world().size() : 0, values_of(7, {9}));

  auto sum = world().all_reduce_async(summed);
  auto broadcast = world().broadcast_async(sent, last_rank());
  EXPECT_EQ(world().all_reduce(1), world().size());
  auto reduce = world().reduce_async(reduced, Max);
  auto rows = world().reduce_scatter_async(own_values({9}));
  auto all = world().all_gather_async(own_values({9}));
  auto gathered = world().gather_async(own_values({9}));
  auto scatter = world().scatter_async(received, inputs);
  world().barrier_async().get();

  for (auto* pending : {&scatter, &reduce, &broadcast, &sum}) pending->get();
  EXPECT_TRUE(close(summed, expected_reduction(Sum, {70000})));
  EXPECT_TRUE(close(sent, values_of(last_rank(), {9})));
  EXPECT_TRUE(close(reduced, world().rank() == 0 ? expected_reduction(Max, {9}) : own_values({9})));
  EXPECT_TRUE(close(rows.get(), own_rows(expected_reduction(Sum, {9}))));
  EXPECT_TRUE(close(all.get().back(), values_of(last_rank(), {9})));
  EXPECT_EQ(gathered.get().size(), inputs.size());
  EXPECT_TRUE(close(received, values_of(7, {9})));
}

TEST(RanksAsync, ReturnsBeforeTheOthersArrive) {
  const TemporaryFolder own;
  const std::filesystem::path flag = world().broadcast((own / "called").string());
  while (world().rank() != 0 && !std::filesystem::exists(flag)) std::this_thread::sleep_for(Seconds(0.001));
  const at::Tensor tensor = at::full({1000}, 1.0);
  auto pending = world().all_reduce_async(tensor);
  if (world().rank() == 0) write_file(flag, "");
  pending.get();
  EXPECT_EQ(tensor[999].item<int>(), world().size());
}

TEST(RanksGroups, SplitAndSubgroup) {
  const World half = world().split(world().rank() % 2);
  EXPECT_EQ(half.rank(), world().rank() / 2);
  const at::Tensor tensor = at::full({70000}, world().rank());
  half.all_reduce(tensor);
  int expected = 0;
  for (int rank = world().rank() % 2; rank < world().size(); rank += 2) expected += rank;
  EXPECT_TRUE(close(tensor, at::full({70000}, expected)));

  const std::vector<int> members = last_rank() > 0 ? std::vector{last_rank(), 0} : std::vector{0};
  const std::optional<World> ends = world().subgroup(members);
  ASSERT_EQ(ends.has_value(), world().rank() == 0 || world().rank() == last_rank());
  if (ends) {
    EXPECT_EQ(ends->all_gather(world().rank()), members);
    EXPECT_EQ(ends->split(0).broadcast(world().rank()), last_rank());
  }
  EXPECT_EQ(world().split(0).all_reduce(1), world().size());
}

TEST(RanksGroups, RankZeroGoesFirstAndTheBarrierHolds) {
  const TemporaryFolder own;
  const std::filesystem::path folder = world().broadcast(own.path().string());
  world().rank_zero_first([&] {
    EXPECT_EQ(std::filesystem::exists(folder / "0"), world().rank() != 0);
    std::this_thread::sleep_for(Seconds(0.02));
    write_file(folder / std::to_string(world().rank()), "");
    EXPECT_TRUE(throws([] { world().barrier(); }, {"barrier()", "rank_zero_first"}));
  });
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder), {}), world().size());
  world().barrier();
}

TEST(RanksArguments, AreCheckedWithoutHarmingTheJob) {
  EXPECT_TRUE(throws([] { world().all_reduce(at::zeros({2}, at::kLong), Mean); }, {"mean of int64"}));
  EXPECT_TRUE(throws([] { world().all_reduce(at::zeros({2}, at::kComplexFloat)); }, {"complex64"}));
  EXPECT_TRUE(throws([] { world().all_reduce(at::Tensor()); }, {"all_reduce", "undefined"}));
  EXPECT_TRUE(throws([] { world().all_reduce(at::zeros({2}).to_sparse()); }, {"dense"}));
  EXPECT_TRUE(throws([] { world().all_reduce(at::zeros({1}).expand({3})); }, {"expanded"}));
  EXPECT_TRUE(throws([] { world().broadcast(at::zeros({2}), world().size()); }, {"there is no rank"}));
  EXPECT_TRUE(throws([] { std::ignore = world().subgroup({0, 0}); }, {"each once"}));
  EXPECT_TRUE(throws([] { world().scatter(at::zeros({2}), {}, world().rank()); }, {"inputs, but got 0"}));
  EXPECT_EQ(world().all_reduce(1), world().size());
}

}  // namespace
}  // namespace lockstep::testing
