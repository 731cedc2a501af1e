#include <algorithm>
#include <set>

#include <lockstep/models/exported/aliases.h>
#include <lockstep/models/exported/interpreter.h>

namespace lockstep::detail::exported {
namespace {

/// Nodes that rewrites have added belong to no block, and do not end one.
size_t end_of_block(const std::vector<Node>& nodes, size_t first) {
  size_t end = first + 1;
  for (size_t next = end; next < nodes.size(); ++next) {
    if (nodes[next].block == nodes[first].block) end = next + 1;
    if (nodes[next].block != nodes[first].block && !nodes[next].block.empty()) break;
  }
  return end;
}

std::vector<ValueId> inputs_of(const std::vector<Node>& nodes, size_t first, size_t end) {
  std::set<ValueId> inputs;
  for (size_t place = end; place-- > first;) {
    for (const ValueId output : nodes[place].outputs) inputs.erase(output);
    for (const Operand& input : nodes[place].inputs) input.for_each_value([&](ValueId id) { inputs.insert(id); });
  }
  return {inputs.begin(), inputs.end()};
}

}  // namespace

void plan_recomputation(Graph& graph, const std::vector<ValueId>& buffers) {
  const Aliases aliases(graph);
  for (size_t first = 0, end = 0; first < graph.nodes.size(); first = end) {
    end = graph.nodes[first].block.empty() ? first + 1 : end_of_block(graph.nodes, first);
    if (end - first == 1) continue;
    std::vector<ValueId> inputs = inputs_of(graph.nodes, first, end);
    const auto is_overwritten = [&](ValueId input) {
      const std::optional<size_t> write = aliases.last_write(input);
      return write >= first && (write >= end || std::ranges::count(buffers, input) == 0);
    };
    if (std::ranges::none_of(inputs, is_overwritten)) graph.recomputed.push_back({first, end, std::move(inputs)});
  }
}

}  // namespace lockstep::detail::exported
