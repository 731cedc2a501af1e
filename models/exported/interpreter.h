#pragma once

#include <lockstep/models/exported/graph.h>

namespace lockstep::detail::exported {

/// Frees a graph from what export took for granted: the strides and types of the example, at least two rows, a CPU, and
/// no backward pass.
void make_portable(Graph& graph);

/// Fills in each node's `last_uses`. Call it after the last change to the graph.
void plan_lifetimes(Graph& graph);

/// Fills in `recomputed` with the graph's blocks. It leaves out one whose input is written to once the block has
/// begun, since that could not run again, unless the block itself updates one of the `buffers`. Call it after the last
/// change to the graph.
void plan_recomputation(Graph& graph, const std::vector<ValueId>& buffers);

/// The graph's outputs for `inputs`. A LibTorch error says which node it came from.
Stack run_graph(const Graph& graph, Stack inputs, const Call& call);

}  // namespace lockstep::detail::exported
