#pragma once

#include <vector>

#include <lockstep/models/exported/graph.h>

namespace lockstep::detail::exported {

/// By the operator's schema alone.
bool writes_to(const Node& node, size_t input);

/// Which of a graph's values may share memory, and which nodes write to it, by the operators' schemas and what those
/// leave unsaid.
class Aliases {
 public:
  explicit Aliases(const Graph& graph);

  /// The places of the nodes that write to this value's memory, in order.
  [[nodiscard]] const std::vector<size_t>& writes(ValueId value) const { return writes_[root_of(value)]; }

  [[nodiscard]] std::optional<size_t> last_write(ValueId value) const {
    return writes(value).empty() ? std::nullopt : std::optional(writes(value).back());
  }

  /// The same for all values that may share memory.
  [[nodiscard]] ValueId root_of(ValueId value) const;
  void join(ValueId output, const Operand& input);
  void join_results(const Node& node);
  void join_results(const Node& node, const Graph& subgraph, const Aliases& inner);

 private:
  mutable std::vector<ValueId> parents_;
  std::vector<std::vector<size_t>> writes_;
};

}  // namespace lockstep::detail::exported
