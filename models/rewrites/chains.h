#pragma once

// A chain is some nodes of which only the last gives a value to others, so that one function can take their place.

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include <lockstep/kernels/fusions.h>
#include <lockstep/models/rewrites/links.h>

namespace lockstep::detail::exported {

struct Chain {
  /// Tensors. Every other value that the last node depends on must be a constant, or come from `Links::inner`.
  std::vector<ValueId> inputs;

  /// Types, sizes and strides may differ from those at export. It leaves to `written` what it does not suit.
  std::function<at::Tensor(at::TensorList inputs, const TensorFunction& written)> fused;
};

/// Puts a node of this `name` in the place of each chain that `ending_at` finds, unless something writes to an input
/// once the chain has begun. Of two that overlap, it takes the one that ends later. Returns how many it replaced.
int64_t fuse_chains(Graph& graph, const std::string& name,
                    std::optional<Chain> (*ending_at)(const Node& last, const Links& links));

}  // namespace lockstep::detail::exported
