#pragma once

#include <optional>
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

  /// How often it is an argument, or an output of the graph.
  [[nodiscard]] int64_t uses(ValueId value) const { return uses_[value]; }

  [[nodiscard]] bool is_written_from(size_t place, ValueId value) const { return aliases_.last_write(value) >= place; }

 private:
  Aliases aliases_;
  std::vector<bool> is_plain_;
  std::vector<std::optional<size_t>> makers_;
  std::vector<int64_t> uses_;
};

}  // namespace lockstep::detail::exported
