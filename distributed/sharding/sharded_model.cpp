#include <lockstep/distributed/sharding/sharded_model.h>

#include <ATen/Context.h>
#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>

#include <lockstep/core/blocks.h>
#include <lockstep/distributed/parallel/model_check.h>
#include <lockstep/distributed/sharding/shard_buckets.h>

namespace lockstep::detail {
namespace {

/// Each in a bucket of its own, so that using one gathers no other.
void shard_for_building(const World& world, const ShardOwners& owners, BucketLayout layout,
                        const std::vector<NamedTensor>& parameters, at::Device device) {
  layout.bucket_bytes = 1;
  layout.channels_last = false;
  Buckets memory(world, owners, parameters, layout);
  shard_buckets(memory, device, {.is_building = true});
}

}  // namespace

void build_sharded_model(const World& world, const ShardOwners& owners, const BucketLayout& layout,
                         const std::function<void()>& build) {
  const BlockTaker take = [&](const std::vector<NamedTensor>& block) {
    std::vector<NamedTensor> parameters = without_repeats(block);
    std::erase_if(parameters, [](const NamedTensor& entry) {
      const at::Tensor& it = entry.tensor;
      return deferred_storage_of(it) != nullptr || it.layout() != at::kStrided || !it.is_leaf();
    });
    if (parameters.empty()) return;
    check_no_shared_memory(parameters);
    shard_for_building(world, owners, layout, parameters, parameters.front().tensor.device());
  };
  const auto restore = c10::make_scope_exit([outer = std::exchange(block_taker, &take)] { block_taker = outer; });
  build();
}

void move_sharded_model(const World& world, const ShardOwners& owners, BucketLayout layout, ModuleAccess& module,
                        bool gathers_ahead) {
  std::vector<NamedTensor> parameters = without_repeats(module.parameters());
  if (!world.device().is_cpu()) shard_for_building(world, owners, layout, parameters, world.device());
  {
    // A recurrent layer would give its weights to cuDNN, by their addresses.
    const auto restore = c10::make_scope_exit(
        [was_on = at::globalContext().userEnabledCuDNN()] { at::globalContext().setUserEnabledCuDNN(was_on); });
    at::globalContext().setUserEnabledCuDNN(false);
    const c10::NoGradGuard no_grad;
    module.move_to(world.device());
  }
  std::erase_if(parameters, [](const NamedTensor& entry) { return entry.tensor.requires_grad(); });
  layout.channels_last = false;
  Buckets frozen(world, owners, parameters, layout);
  shard_buckets(frozen, world.device(), {.gathers_ahead = gathers_ahead});
}

}  // namespace lockstep::detail
