#pragma once

// Export bakes the mode into a graph, as arguments of its dropouts and norms. These functions read and change those.

#include <string>

#include <lockstep/models/exported/program.h>

namespace lockstep::detail::exported {

/// Whether the graph has dropouts or batch norms, and all of them are switched off.
bool was_exported_for_evaluation(Program& program);

/// Switches off dropout and batch statistics. If the result would still not do for evaluation, it returns why.
std::string switch_to_evaluation(Program& program);

/// Makes batch norms use their running statistics, and leave them alone. Throws if one cannot.
void freeze_batch_norms(Program& program);

/// Makes the batch norms that use a batch's statistics go through `Call::batch_norm`, if there is one, and refuse a
/// single value for each channel if not. Returns whether there are any. With `must_synchronize`, it throws if one could
/// not go through that function.
bool route_batch_norms(Program& program, bool must_synchronize);

/// Throws if, with these sizes, a batch norm would have a single value for each channel.
void check_batch_norm_sizes(const Graph& graph, const Sizes& sizes);

}  // namespace lockstep::detail::exported
