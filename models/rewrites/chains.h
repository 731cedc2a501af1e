#pragma once

// A chain is some nodes of which only the last gives a value to others, so that one function can take their place.

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <lockstep/kernels/fusions.h>
#include <lockstep/models/rewrites/dataflow.h>

namespace lockstep::detail::exported {

struct Chain {
  /// Tensors. Every other value that the last node depends on must be a constant, or come from `Links::inner`.
  std::vector<ValueId> inputs;

  /// Types, sizes and strides may differ from those at export. It leaves to `written` what it does not suit.
  std::function<at::Tensor(at::TensorList inputs, const TensorFunction& written)> fused;
};

/// What a search for a chain may ask of the graph. A `target` is such as "aten.mul.Tensor".
class Links {
 public:
  explicit Links(const Graph& graph) : graph_(graph), flow_(graph) {}

  [[nodiscard]] const Dataflow& flow() const { return flow_; }

  /// The node that makes this operand, if it has that target and nothing writes to its result. Otherwise null.
  [[nodiscard]] const Node* maker(const Operand& operand, std::string_view target) const;

  /// The same, if this is the only use of its result too.
  [[nodiscard]] const Node* inner(const Operand& operand, std::string_view target) const;

  /// Null unless the operand is one of the graph's tensors.
  [[nodiscard]] const TensorMeta* tensor(const Operand& operand) const;

  /// Whether both are tensors, which had the same type and sizes at export.
  [[nodiscard]] bool are_alike(const Operand& one, const Operand& other) const;

 private:
  const Graph& graph_;
  Dataflow flow_;
};

/// The value of a real constant, also where it stands for a tensor.
std::optional<double> constant_number(const Operand& operand);

/// Whether the node adds its first two inputs, with no factor.
bool is_plain_sum(const Node& node);

bool is_last_axis(const c10::IValue& axis, const TensorMeta& tensor);

/// Puts a node of this `name` in the place of each chain that `ending_at` finds, unless something writes to an input
/// once the chain has begun. Of two that overlap, it takes the one that ends later. Returns how many it replaced.
int64_t fuse_chains(Graph& graph, const std::string& name,
                    std::optional<Chain> (*ending_at)(const Node& last, const Links& links));

}  // namespace lockstep::detail::exported
