#pragma once

#include <optional>
#include <set>
#include <vector>

#include <lockstep/models/exported/aliases.h>
#include <lockstep/models/exported/graph.h>

namespace lockstep::detail::exported {

/// Who makes and who uses each value of a graph, as it was when this was made.
class Dataflow {
 public:
  explicit Dataflow(const Graph& graph);

  /// Whether the node only calls an operator of ATen's for one tensor, outside any `vmap`. Where that takes a
  /// tensor, it then has one of the graph's, or None if it is optional. Only arithmetic may have a constant there.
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
  [[nodiscard]] bool is_input_written_from(size_t place, const Node& reader) const;

  [[nodiscard]] bool may_share_memory(ValueId one, ValueId other) const {
    return aliases_.root_of(one) == aliases_.root_of(other);
  }

 private:
  Aliases aliases_;
  std::vector<bool> is_plain_;
  std::vector<std::optional<size_t>> makers_;
  std::vector<std::optional<size_t>> vmap_starts_;
  std::vector<int64_t> uses_;
};

/// Removes those of the `doubtful` nodes whose results nothing needs. Each must have one result, and no other effect.
void remove_unused(Graph& graph, const std::set<size_t>& doubtful);

/// A graph of some of another's nodes, ready to run. Its values are numbered anew, so its cost is only its own size.
Graph graph_of(std::vector<Node> nodes, const std::vector<ValueId>& inputs, const std::vector<ValueId>& outputs);

}  // namespace lockstep::detail::exported
