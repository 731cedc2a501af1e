#include <lockstep/distributed/route/route.h>

#include <lockstep/distributed/exact/exact_exchange.h>
#include <lockstep/distributed/exact/exact_math.h>
#include <lockstep/distributed/route/sharded_gradient_exchange.h>
#include <lockstep/distributed/route/shared_memory_exchange.h>
#include <lockstep/distributed/startup/overrides.h>

namespace lockstep::detail {
namespace {

/// Our own loops touch the memory, and read other ranks' where they can.
constexpr BucketLayout kHostLayout{.alignment = kCacheLine, .equal_shards = false, .tries_shared_memory = true};

/// Only ATen's operators touch it. A GPU's fastest matrix kernels need this alignment, and NCCL needs equal shards.
constexpr BucketLayout kAtenLayout{.alignment = 256, .equal_shards = true, .tries_shared_memory = false};

bool needs_aten(at::Device device) {
  return !device.is_cpu() || Overrides().updates_through_aten;
}

BucketLayout layout_for(const World& world) {
  BucketLayout layout = bucket_layout(world.device());
  if (world.exact()) layout.tries_shared_memory = false;  // Its exchange addresses no other rank's buckets.
  return layout;
}

}  // namespace

BucketLayout bucket_layout(at::Device device) {
  return needs_aten(device) ? kAtenLayout : kHostLayout;
}

Route::Route(const World& world, const std::vector<NamedTensor>& parameters, const DataParallelOptions& options)
    : memory(world, parameters, options, layout_for(world)) {
  if (needs_aten(world.device())) {
    writer = make_batched_writer(memory, gradients);
    math = make_aten_math(world, memory, gradients);
  } else {
    writer = make_direct_writer(memory, gradients);
    math = make_host_math(world, memory, gradients);
  }
  if (world.exact()) {
    math = make_exact_math(std::move(math), world, memory, gradients);
    exchange = std::make_unique<ExactExchange>(world, memory, gradients, *math, options);
  } else if (memory.shards_gradients) {
    exchange = std::make_unique<ShardedGradientExchange>(world, memory, gradients, *math, options);
  } else if (memory.is_shared) {
    exchange = std::make_unique<SharedMemoryExchange>(world, memory, *math, options);
  } else {
    exchange = std::make_unique<ShardExchange>(world, memory, *math, options);
  }
}

}  // namespace lockstep::detail
