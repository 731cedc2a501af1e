#pragma once

#include <lockstep/models/exported/graph.h>

namespace lockstep::detail::exported {

/// Fills in each node's `last_uses`. Call it after the last change to the graph.
void plan_lifetimes(Graph& graph);

/// The graph's outputs for `inputs`. A LibTorch error says which node it came from.
Stack run_graph(const Graph& graph, Stack inputs, const Call& call);

}  // namespace lockstep::detail::exported
