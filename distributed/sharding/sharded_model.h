#pragma once

#include <functional>

#include <lockstep/distributed/parallel/module_access.h>
#include <lockstep/distributed/step/buckets.h>

// Sharding the parameters that have no place for a gradient. Both are collectives.

namespace lockstep::detail {

/// Runs `build`, in which `block_built` shards the parameters of each block.
void build_sharded_model(const World& world, const ShardOwners& owners, const BucketLayout& layout,
                         const std::function<void()>& build);

/// Moves the model to the rank's device, which never holds all of it, and shards its frozen parameters.
void move_sharded_model(const World& world, const ShardOwners& owners, BucketLayout layout, ModuleAccess& module,
                        bool gathers_ahead);

}  // namespace lockstep::detail
