// What sharding keeps on the GPU and sends, while the host runs ahead of it.

#include <c10/core/CachingDeviceAllocator.h>

#include <lockstep/lockstep.h>

#include "gpu/gpu_testing.h"
#include "support/models.h"

namespace lockstep::testing {
namespace {

/// Each block fills a bucket, and has a gain that autocast leaves in float32, as a norm's.
struct DeepStack : torch::nn::Module {
  static constexpr int64_t kBlocks = 32;
  static constexpr int64_t kWidth = 128;
  static constexpr int64_t kBucketBytes = (kWidth + 1) * kWidth * 4;

  DeepStack() {
    for (int64_t block = 0; block < kBlocks; ++block) {
      weights.push_back(register_parameter(detail::concat("weight", block), seeded({kWidth, kWidth}, block) / 16));
      gains.push_back(register_parameter(detail::concat("gain", block), seeded({kWidth}, block)));
    }
  }

  [[nodiscard]] at::Tensor loss(Precision precision) const {
    const Autocast autocast(world().device(), precision);
    at::Tensor states = on_device(seeded({1, kWidth}, 1));
    for (int64_t block = 0; block < kBlocks; ++block) states = states + states.mm(weights[block]).tanh() * gains[block];
    return mean_square(states);
  }

  std::vector<at::Tensor> weights, gains;
};

DataParallel<DeepStack> deep_stack(Sharding sharding) {
  return {world(), DeepStack(), {.bucket_bytes = DeepStack::kBucketBytes, .sharding = sharding}};
}

/// How far the allocator's peak rises in the second of two calls. The first makes the state and the workspaces.
double peak_in_buckets(const std::function<void()>& action) {
  const c10::Device device = world().device();
  c10::DeviceAllocator& allocator = *c10::getDeviceAllocator(device.type());
  action();
  detail::StreamEvent(device).wait();
  allocator.resetPeakStats(device.index());
  const int64_t before = allocator.getDeviceStats(device.index()).active_bytes.front().current;
  keep_gpu_busy(200);
  action();
  const int64_t peak = allocator.getDeviceStats(device.index()).active_bytes.front().peak;
  return static_cast<double>(peak - before) / DeepStack::kBucketBytes;
}

TEST(GpuMemory, ShardingKeepsAFewBucketsHoweverFarTheHostIsAhead) {
  if (world().size() == 1) GTEST_SKIP();
  for (const Sharding sharding : {Sharding::Gradients, Sharding::Parameters}) {
    for (const Precision precision : {Precision::Float32, Precision::BFloat16}) {
      if (sharding == Sharding::Gradients && precision != Precision::Float32) continue;  // Autograd keeps the casts.
      SCOPED_TRACE(detail::concat(to_string(sharding), " in ", scalar_type(precision)));
      DataParallel model = deep_stack(sharding);
      SGD optimizer(model, {.lr = 1e-3});
      const double peak = peak_in_buckets([&] {
        model.backward(model->loss(precision), 1);
        optimizer.step();
      });
      RecordProperty(detail::concat(to_string(sharding), '_', scalar_type(precision)), detail::concat(peak));
      EXPECT_GT(peak, 1);
      EXPECT_LT(peak, sharding == Sharding::Gradients ? 7 : 12);  // With autograd's own gradients, of 32.
    }
  }
}

TEST(GpuMemory, EvaluationUnderAutocastKeepsNoCopyOfTheModel) {
  if (world().size() == 1) GTEST_SKIP();
  const DataParallel model = deep_stack(Sharding::Parameters);
  const c10::NoGradGuard no_grad;
  EXPECT_LT(peak_in_buckets([&] { static_cast<void>(model->loss(Precision::BFloat16)); }), 5);
}

TEST(GpuMemory, UnderAutocastShardedWeightsTravelInSixteenBits) {
  SKIP_UNLESS_SIMULATED();
  if (world().size() == 1 || world().backend() != Backend::Nccl) GTEST_SKIP();
  DataParallel model = deep_stack(Sharding::Parameters);
  SGD optimizer(model, {.lr = 1e-6});
  const auto models_received = [&](Precision precision) {
    int64_t before = 0;
    for (int step = 0; step < 2; ++step) {  // The first learns what to gather ahead.
      before = simulated::bytes_from_nccl();
      model.backward(model->loss(precision), 1);
      optimizer.step();
    }
    const auto buckets = static_cast<double>(simulated::bytes_from_nccl() - before) / DeepStack::kBucketBytes;
    return buckets / DeepStack::kBlocks - 1.0 / world().size();  // Without its shard of the gradients.
  };
  EXPECT_NEAR(models_received(Precision::Float32), 1.9, 0.1);
  EXPECT_NEAR(models_received(Precision::BFloat16), 0.95, 0.1);
  EXPECT_NEAR(models_received(Precision::Float16), 0.95, 0.1);
}

}  // namespace
}  // namespace lockstep::testing
