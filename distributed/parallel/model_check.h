#pragma once

#include <vector>

#include <lockstep/distributed/data_parallel.h>

namespace lockstep::detail {

/// `tensors`, with each tied one under its first name only.
std::vector<NamedTensor> without_repeats(std::vector<NamedTensor> tensors);

/// Throws on every rank, naming the first difference, unless all hold the same names, shapes, types, layouts, ties,
/// frozen parameters, options, graph and program's flags. Also refuses what cannot be trained. A collective.
void check_same_model(const World& world, const ModuleAccess& module, const DataParallelOptions& options);

/// Separate parameters over one memory would be untied by the move into buckets, and train apart from then on.
void check_no_shared_memory(std::vector<NamedTensor> parameters);

/// Moves the parameters and buffers to `device`, unless they are all there. Handles to them stay valid.
void move_model(ModuleAccess& module, at::Device device);

}  // namespace lockstep::detail
