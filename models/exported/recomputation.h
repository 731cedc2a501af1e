#pragma once

#include <lockstep/models/exported/graph.h>

namespace lockstep::detail::exported {

/// Fills in `recomputed` with the graph's blocks. It leaves out one whose input is written to once the block has
/// begun, since that could not run again, unless the block itself updates one of the `buffers`. Call it after the last
/// change to the graph.
void plan_recomputation(Graph& graph, const std::vector<ValueId>& buffers);

}  // namespace lockstep::detail::exported
