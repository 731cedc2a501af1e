#pragma once

#include <optional>
#include <set>
#include <string_view>
#include <vector>

#include <lockstep/models/exported/aliases.h>
#include <lockstep/models/exported/graph.h>

namespace lockstep::detail::exported {

/// Who makes and who uses each value of a graph, as it was when this was made.
class Dataflow {
 public:
  explicit Dataflow(const Graph& graph);

  /// Whether the node only calls an operator of ATen's for one tensor, outside any `vmap`.
  [[nodiscard]] bool is_plain(size_t place) const { return is_plain_[place]; }

  /// The place of the plain node that makes this value, unless anything writes to the value's memory.
  [[nodiscard]] std::optional<size_t> pure_maker(ValueId value) const;

  /// The place of the node that makes this value. Nothing for an input of the graph.
  [[nodiscard]] std::optional<size_t> maker(ValueId value) const { return makers_[value]; }

  /// The places of the nodes that write to this value's memory.
  [[nodiscard]] const std::vector<size_t>& writes(ValueId value) const { return aliases_.writes(value); }

  /// The place of the node that enters the outermost `vmap` around this one, if there is any.
  [[nodiscard]] std::optional<size_t> vmap_start(size_t place) const { return vmap_starts_[place]; }

  /// How often it is an argument, or an output of the graph.
  [[nodiscard]] int64_t uses(ValueId value) const { return uses_[value]; }

  [[nodiscard]] bool is_written_from(size_t place, ValueId value) const { return aliases_.last_write(value) >= place; }

 private:
  Aliases aliases_;
  std::vector<bool> is_plain_;
  std::vector<std::optional<size_t>> makers_;
  std::vector<std::optional<size_t>> vmap_starts_;
  std::vector<int64_t> uses_;
};

/// Follows values back to the nodes that make them, for a rewrite that looks for a pattern.
class Makers {
 public:
  Makers(const Graph& graph, const Dataflow& flow) : graph_(graph), flow_(flow) {}

  /// The `pure_maker` of this operand, if it calls that operator, such as "aten::mul". Otherwise null.
  [[nodiscard]] const Node* of(const Operand& operand, std::string_view name) const;

  /// What the operand was before any whole slices, and conversions to the type that it had at export. Under autocast,
  /// such a conversion may still widen it.
  [[nodiscard]] Operand behind_no_ops(Operand operand) const;

 private:
  const Graph& graph_;
  const Dataflow& flow_;
};

/// Removes those of the `doubtful` nodes whose results nothing needs. Each must have one result, and no other effect.
void remove_unused(Graph& graph, const std::set<size_t>& doubtful);

/// A graph of some of another's nodes, ready to run. Its values are numbered anew, so its cost is only its own size.
Graph graph_of(std::vector<Node> nodes, const std::vector<ValueId>& inputs, const std::vector<ValueId>& outputs);

}  // namespace lockstep::detail::exported
