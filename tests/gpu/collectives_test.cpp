// Collectives on the GPU, against the same ones on the CPU.

#include <ATen/ops/full.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/zeros.h>
#include <c10/core/InferenceMode.h>

#include <lockstep/core/stream.h>

#include "gpu/gpu_testing.h"

namespace lockstep::testing {
namespace {

using enum ReduceOp;

/// Small whole numbers, whose sums and products every type holds exactly.
at::Tensor own_values(at::IntArrayRef shape, at::ScalarType type = at::kFloat) {
  return seeded(shape, world().rank() + 1).add(1).mul(1.5).floor().to(type);
}

void expect_same(const std::vector<at::Tensor>& actual, const std::vector<at::Tensor>& expected) {
  ASSERT_EQ(actual.size(), expected.size());
  for (size_t i = 0; i < actual.size(); ++i) {
    EXPECT_EQ(actual[i].device(), world().device());
    EXPECT_TRUE(close(actual[i], expected[i]));
  }
}

TEST(GpuCollectives, ReductionsOfEveryTypeAndOperation) {
  for (const at::ScalarType type : {at::kFloat, at::kDouble, at::kHalf, at::kBFloat16, at::kLong, at::kInt, at::kShort,
                                    at::kChar, at::kByte, at::kBool}) {
    for (const ReduceOp op : {Sum, Mean, Min, Max, Product}) {
      if (op == Mean && !at::isFloatingType(type)) continue;
      SCOPED_TRACE(detail::concat(type, ' ', to_string(op)));
      const double tolerance = op == Mean ? 0.03 : 0;
      const at::Tensor own = own_values({int64_t{2} * world().size(), 5}, type);
      const at::Tensor expected = own.clone();
      world().all_reduce(expected, op);

      const at::Tensor everywhere = on_device(own);
      world().all_reduce(everywhere, op);
      EXPECT_TRUE(close(everywhere, expected, tolerance));
      const at::Tensor on_root = on_device(own);
      world().reduce(on_root, op, last_rank());
      EXPECT_TRUE(close(on_root, world().rank() == last_rank() ? expected : own, tolerance));
      EXPECT_TRUE(close(world().reduce_scatter(on_device(own), op), own_rows(expected), tolerance));
    }
  }
}

TEST(GpuCollectives, NanSpreadsThroughMinAndMax) {
  for (const ReduceOp op : {Min, Max}) {
    const at::Tensor values = at::ones({3});
    if (world().rank() == last_rank()) values[1] = NAN;
    const at::Tensor reduced = on_device(values);
    world().all_reduce(reduced, op);
    EXPECT_TRUE(close(reduced, at::ones({3}).index_fill(0, at::ones({1}, at::kLong), NAN)));
  }
}

TEST(GpuCollectives, UnequalAndEmptyShares) {
  for (const int64_t rows : {0, 1, 7}) {
    const at::Tensor own = own_values({rows, 3});
    EXPECT_TRUE(close(world().reduce_scatter(on_device(own)), world().reduce_scatter(own)));
    for (const at::ScalarType type : {at::kFloat, at::kShort, at::kBool, at::kComplexFloat}) {
      for (const int64_t length : {rows, rows * world().rank()}) {
        const at::Tensor share = own_values({length, 3}, type);
        expect_same(world().all_gather(on_device(share)), world().all_gather(share));
        expect_same(world().gather(on_device(share), last_rank()), world().gather(share, last_rank()));
      }
    }
  }
  expect_same(world().all_gather(on_device(own_values({}))), world().all_gather(own_values({})));
}

TEST(GpuCollectives, BroadcastAndScatterIntoAnyStrides) {
  const at::Tensor expected = own_values({4, 6}, at::kShort);
  const at::Tensor view = on_device(expected).t().contiguous().t();
  world().broadcast(expected, last_rank());
  world().broadcast(view, last_rank());
  EXPECT_TRUE(close(view, expected));

  std::vector<at::Tensor> inputs;
  for (int rank = 0; world().rank() == 0 && rank < world().size(); ++rank)
    inputs.push_back(on_device(expected.add(rank)));
  world().scatter(view, inputs);
  EXPECT_TRUE(close(view, expected.add(world().rank())));
}

TEST(GpuCollectives, FollowTheCallersStreamAndHoldIt) {
  const detail::OnStream aside(detail::side_stream(world().device(), detail::SideStream::Upload));
  for (const bool asynchronous : {false, true}) {
    const at::Tensor values = at::zeros({100000}, world().device());
    keep_gpu_busy(20);
    values.add_(1);
    asynchronous ? world().all_reduce_async(values).get() : world().all_reduce(values);
    values.add_(1);
    const at::Tensor gathered =
        (asynchronous ? world().all_gather_async(values).get() : world().all_gather(values)).back();
    EXPECT_TRUE(close(gathered.mul(2), at::full({100000}, 2.0F * static_cast<float>(world().size() + 1))));
  }
}

TEST(GpuCollectives, ResultsAndInputsMayBeDroppedAtOnce) {
  for (int round = 0; round < 3; ++round) {
    static_cast<void>(world().reduce_scatter(at::ones({12}, world().device())).sum());
    static_cast<void>(world().all_gather(at::ones({12}, world().device())).back().sum());
    static_cast<void>(world().all_reduce_async(at::ones({12}, world().device())));
  }
  EXPECT_EQ(world().all_reduce(1), world().size());
}

TEST(GpuCollectives, NcclDoesNotMakeTheHostWait) {
  SKIP_UNLESS_SIMULATED();
  const at::Tensor values = at::ones({6}, world().device());
  const int64_t waits = simulated::host_waits();
  world().all_reduce(values);
  world().broadcast(values);
  static_cast<void>(world().all_gather(values));
  EXPECT_EQ(simulated::host_waits() == waits, world().backend() == Backend::Nccl || world().size() == 1);
}

TEST(GpuCollectives, GroupsAndInferenceTensors) {
  const c10::InferenceMode inference;
  const World half = world().split(world().rank() % 2);
  const at::Tensor count = at::ones({}, world().device());
  half.all_reduce_async(count).get();
  World::alone().all_reduce(count);
  EXPECT_EQ(count.item<float>(), half.size());
  EXPECT_EQ(World::alone().device(), world().device());
}

}  // namespace
}  // namespace lockstep::testing
