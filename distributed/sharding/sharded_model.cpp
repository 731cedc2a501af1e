#include <lockstep/distributed/sharding/sharded_model.h>

#include <ATen/Context.h>
#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>

#include <lockstep/core/blocks.h>
#include <lockstep/distributed/parallel/model_check.h>
#include <lockstep/distributed/sharding/shard_buckets.h>

namespace lockstep::detail {

void build_in_blocks(const World& world, const DataParallelOptions& options, const std::function<void()>& build) {
  if (!shards_parameters(world, options)) return build();
  const ShardOwners owners(world, options.shard_within_node);
  const BlockTaker take = [&](const std::vector<NamedTensor>& block) {
    std::vector<NamedTensor> parameters = without_repeats(block);
    std::erase_if(parameters, [](const NamedTensor& entry) {
      const at::Tensor& it = entry.tensor;
      return deferred_storage_of(it) != nullptr || it.layout() != at::kStrided || !it.is_leaf();
    });
    if (parameters.empty()) return;
    check_no_shared_memory(parameters);
    shard_parameters(world, owners, parameters, options, parameters.front().tensor.device(), ShardedUse::Building);
  };
  const auto restore = c10::make_scope_exit([outer = std::exchange(block_taker, &take)] { block_taker = outer; });
  build();
}

void move_sharded_model(const World& world, ModuleAccess& module, const DataParallelOptions& options) {
  const ShardOwners owners(world, options.shard_within_node);
  std::vector<NamedTensor> parameters = without_repeats(module.parameters());
  if (!world.device().is_cpu())
    shard_parameters(world, owners, parameters, options, world.device(), ShardedUse::Building);
  {
    // A recurrent layer would give its weights to cuDNN, by their addresses.
    const auto restore = c10::make_scope_exit(
        [was_on = at::globalContext().userEnabledCuDNN()] { at::globalContext().setUserEnabledCuDNN(was_on); });
    at::globalContext().setUserEnabledCuDNN(false);
    const c10::NoGradGuard no_grad;
    module.move_to(world.device());
  }
  std::erase_if(parameters, [](const NamedTensor& entry) { return entry.tensor.requires_grad(); });
  shard_parameters(world, owners, parameters, options, world.device(), ShardedUse::Training);
}

}  // namespace lockstep::detail
