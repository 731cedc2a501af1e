#pragma once

// Changes that make a graph faster, and its results differ only in rounding. Random numbers are drawn as before. Each
// returns the number of places that it changed, and leaves subgraphs alone.

#include <cstdint>
#include <vector>

#include <lockstep/models/exported/program.h>
#include <lockstep/models/exported_model.h>

namespace lockstep::detail::exported {

/// Applies those of the following that are wanted, and notes them in `program.rewritten`.
void rewrite_for_speed(Program& program, const GraphRewrites& wanted);

/// Arithmetic that amounts to GELU or SiLU becomes that operator.
int64_t fuse_activations(Graph& graph);

/// Where only one position of a sequence is selected, the layers before that compute only that one.
int64_t skip_unused_positions(Graph& graph);

/// Attention computes only what its mask shows, and takes keys before they are repeated for grouped queries. The host
/// never waits for a GPU to decide.
int64_t simplify_attention_masks(Graph& graph, const std::vector<HeldInput>& held);

/// A linear layer whose logits only a cross entropy reads is joined with it.
int64_t join_output_layers(Graph& graph, const std::vector<HeldInput>& held);

/// A plain mean cross entropy becomes `mean_cross_entropy`.
int64_t fuse_cross_entropies(Graph& graph);

/// An RMS norm that is written out in arithmetic takes one pass each way.
int64_t fuse_norms(Graph& graph);

/// So does a rotary embedding of queries or keys.
int64_t fuse_rotations(Graph& graph);

/// So does an activation times another tensor, as in SwiGLU.
int64_t fuse_gates(Graph& graph);

/// A low-rank adapter's second product scales and adds its result as it goes.
int64_t fuse_adapters(Graph& graph);

/// A 16-bit weight that the graph widens for each use is used as it is, or else widened again in backward.
int64_t keep_weights_narrow(Graph& graph, const std::vector<HeldInput>& held);

}  // namespace lockstep::detail::exported
