#pragma once

#include <vector>

#include <lockstep/models/exported/graph.h>

namespace lockstep::detail::exported {

/// Which of a graph's values may share memory, and which nodes write to it, by the operators' schemas.
class Aliases {
 public:
  explicit Aliases(const Graph& graph);

  /// The place of the last node that writes to this value's memory, if any does.
  [[nodiscard]] std::optional<size_t> last_write(ValueId value) const { return last_writes_[root_of(value)]; }

  /// The same for all values that may share memory.
  [[nodiscard]] ValueId root_of(ValueId value) const;

 private:
  mutable std::vector<ValueId> parents_;
  std::vector<std::optional<size_t>> last_writes_;
};

}  // namespace lockstep::detail::exported
