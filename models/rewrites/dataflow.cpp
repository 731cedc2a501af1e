#include <lockstep/models/rewrites/dataflow.h>

#include <unordered_map>

#include <lockstep/models/exported/interpreter.h>

namespace lockstep::detail::exported {
namespace {

using NewIds = std::unordered_map<ValueId, ValueId>;

ValueId renumbered(ValueId id, NewIds& ids) {
  return id == kNoValue ? id : ids.try_emplace(id, ids.size()).first->second;
}

void renumber(Operand& operand, NewIds& ids) {
  operand.value = renumbered(operand.value, ids);
  for (Operand& element : operand.elements) renumber(element, ids);
}

}  // namespace

Dataflow::Dataflow(const Graph& graph) : aliases_(graph), makers_(graph.values.size()), uses_(graph.values.size()) {
  const auto use = [&](ValueId id) { ++uses_[id]; };
  int64_t vmap_depth = 0;
  for (size_t place = 0; place < graph.nodes.size(); ++place) {
    const Node& node = graph.nodes[place];
    vmap_starts_.push_back(vmap_depth > 0 ? vmap_starts_.back() : std::nullopt);
    if (node.target.ends_with("_vmap_increment_nesting") && vmap_depth++ == 0) vmap_starts_.back() = place;
    if (node.target.ends_with("_vmap_decrement_nesting")) --vmap_depth;
    const bool gives_tensor = node.outputs.size() == 1 && node.outputs[0] != kNoValue &&
                              graph.values[node.outputs[0]].kind == Value::Kind::Tensor;
    is_plain_.push_back(gives_tensor && vmap_depth == 0 && node.op && !node.run && node.target.starts_with("aten."));
    for (const ValueId output : node.outputs) {
      if (output != kNoValue) makers_[output] = place;
    }
    for (const Operand& input : node.inputs) input.for_each_value(use);
  }
  for (const Operand& output : graph.outputs) output.for_each_value(use);
}

std::optional<size_t> Dataflow::pure_maker(ValueId value) const {
  const std::optional<size_t> place = makers_[value];
  return place && is_plain_[*place] && !aliases_.last_write(value) ? place : std::nullopt;
}

Graph graph_of(std::vector<Node> nodes, const std::vector<ValueId>& inputs, const std::vector<ValueId>& outputs) {
  Graph graph{.nodes = std::move(nodes)};
  NewIds ids;
  for (const ValueId id : inputs) graph.inputs.push_back(renumbered(id, ids));
  for (Node& node : graph.nodes) {
    for (Operand& input : node.inputs) renumber(input, ids);
    for (ValueId& output : node.outputs) output = renumbered(output, ids);
  }
  for (const ValueId id : outputs) graph.outputs.push_back(Operand::of_value(renumbered(id, ids)));
  graph.values.resize(ids.size());
  plan_lifetimes(graph);
  return graph;
}

}  // namespace lockstep::detail::exported
