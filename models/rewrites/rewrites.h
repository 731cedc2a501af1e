#pragma once

// Changes that make a graph faster, and its results differ only in rounding. Random numbers are drawn as before. Each
// returns the number of places that it changed, and leaves subgraphs alone.

#include <cstdint>
#include <vector>

#include <lockstep/models/exported/program.h>

namespace lockstep::detail::exported {

/// Arithmetic that amounts to GELU or SiLU becomes that operator.
int64_t fuse_activations(Graph& graph);

/// Where only one position of a sequence is selected, the layers before that compute only that one.
int64_t skip_unused_positions(Graph& graph);

/// Attention drops a mask that hides nothing, and takes a causal one as a flag. The host never waits for a GPU to
/// decide.
int64_t simplify_attention_masks(Graph& graph, const std::vector<HeldInput>& held);

/// A plain mean cross entropy becomes `mean_cross_entropy`.
int64_t fuse_cross_entropies(Graph& graph);

}  // namespace lockstep::detail::exported
