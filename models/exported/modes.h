#pragma once

// Export bakes the mode into a graph, as arguments of its dropouts and norms. These functions read and change those.

#include <string>

#include <lockstep/models/exported/program.h>

namespace lockstep::detail::exported {

/// Describes the first dropout or norm that is in evaluation mode, and would act otherwise in training. Empty if there
/// is none. Export leaves no sign of the dropout of attention, or of any other `if self.training`.
std::string find_part_in_evaluation(Program& program, bool batch_norms_are_frozen);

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
