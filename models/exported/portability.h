#pragma once

#include <lockstep/models/exported/graph.h>

namespace lockstep::detail::exported {

/// Frees a graph from what export took for granted: the strides and types of the example, at least two rows, a CPU, and
/// no backward pass.
void make_portable(Graph& graph);

}  // namespace lockstep::detail::exported
