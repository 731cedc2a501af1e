#pragma once

#include <optional>
#include <string_view>

#include <lockstep/models/rewrites/dataflow.h>

namespace lockstep::detail::exported {

/// What a search for a pattern may ask of a graph. Types and sizes are those at export.
class Links {
 public:
  explicit Links(const Graph& graph) : graph_(graph), flow_(graph) {}

  [[nodiscard]] const Dataflow& flow() const { return flow_; }

  /// The `pure_maker` of this operand, or null.
  [[nodiscard]] const Node* maker(const Operand& operand) const;

  /// The same, if it `is` that operator.
  [[nodiscard]] const Node* maker(const Operand& operand, std::string_view name) const;

  /// The same, if this is the only use of its result too.
  [[nodiscard]] const Node* inner(const Operand& operand, std::string_view name) const;

  /// What the operand was before any whole slices, and conversions to the type that it had. Under autocast, such a
  /// conversion may still widen it.
  [[nodiscard]] Operand behind_no_ops(Operand operand) const;

  /// Null unless the operand is one of the graph's tensors.
  [[nodiscard]] const TensorMeta* tensor(const Operand& operand) const;

  /// It is 0 for what is no tensor.
  [[nodiscard]] size_t dimensions(const Operand& operand) const;

  /// Whether it is an `aten.linear` that treats all rows alike. A weight of one dimension would shift the axes, and a
  /// bias of several can have rows of its own.
  [[nodiscard]] bool is_linear_layer(const Node& node) const;

  /// Whether both are tensors of the same type and sizes.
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

/// Nothing unless it is fixed.
std::optional<int64_t> last_size_of(const TensorMeta& tensor);

}  // namespace lockstep::detail::exported
