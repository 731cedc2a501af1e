#pragma once

#include <memory>

#include <lockstep/distributed/step/step.h>

namespace lockstep::detail {

/// Moves a model to the rank's device and into buckets, and chooses the parts of its steps. This is the only reader of
/// the options for sharding, overlap and exact mode, and it refuses those that do not go together. A collective.
std::shared_ptr<Step> make_step(const World& world, const std::shared_ptr<ModuleAccess>& module,
                                const DataParallelOptions& options);

}  // namespace lockstep::detail
