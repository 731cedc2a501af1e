#pragma once

#include <lockstep/distributed/data_parallel.h>

namespace lockstep::detail {

/// A lone rank has nobody to share them with.
inline bool shards_parameters(const World& world, const DataParallelOptions& options) {
  return options.sharding == Sharding::Parameters && world.size() > 1;
}

/// Moves the model to the rank's device, which never holds all of it, and shards its frozen parameters. A collective.
void move_sharded_model(const World& world, ModuleAccess& module, const DataParallelOptions& options);

}  // namespace lockstep::detail
