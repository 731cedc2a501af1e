#pragma once

#include <lockstep/distributed/parallel/module_access.h>
#include <lockstep/distributed/world.h>
#include <lockstep/formats/safetensors.h>

// A buffer may be a cache, such as a table of positions, that grows with the inputs that its rank has seen.

namespace lockstep::detail {

/// The buffers that have one shape on all ranks. A collective.
std::vector<NamedTensor> common_buffers(const World& world, const ModuleAccess& module);

/// Copies `saved` into the model's `weights`, whose buffers grow to fit. One that only extends the saved one stays. If
/// that leaves any difference, it changes nothing and throws a list.
void load_growing_buffers(const ModuleAccess& module, const TensorMap& weights, TensorMap saved);

}  // namespace lockstep::detail
