#include <lockstep/models/rewrites/dataflow.h>

#include <algorithm>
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

/// A damaged file may have a number or None in the place of a tensor.
bool has_its_tensors(const Node& node) {
  if (node.is_any({"aten::add", "aten::sub", "aten::mul", "aten::div", "aten::floor_divide"})) return true;
  for (size_t place = 0; const Operand& input : node.inputs) {
    const bool takes_tensor =
        node.op->schema().arguments()[place++].type()->isSubtypeOf(*c10::OptionalType::ofTensor());
    // Where a tensor is not optional, None has become an undefined one.
    if (takes_tensor && input.kind != Operand::Kind::Value && !input.is_none()) return false;
  }
  return true;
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
    is_plain_.push_back(gives_tensor && vmap_depth == 0 && node.op && !node.run && node.target.starts_with("aten.") &&
                        has_its_tensors(node));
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

bool Dataflow::is_input_written_from(size_t place, const Node& reader) const {
  return std::ranges::any_of(reader.inputs, [&](const Operand& input) {
    return input.value != kNoValue && is_written_from(place, input.value);
  });
}

void remove_unused(Graph& graph, const std::set<size_t>& doubtful) {
  std::vector<bool> is_used(graph.values.size());
  const auto use = [&](ValueId id) { is_used[id] = true; };
  for (const Operand& output : graph.outputs) output.for_each_value(use);
  std::vector<Node> kept;
  for (size_t place = graph.nodes.size(); place-- > 0;) {
    Node& node = graph.nodes[place];
    if (doubtful.contains(place) && !is_used[node.outputs[0]]) continue;
    for (const Operand& input : node.inputs) input.for_each_value(use);
    kept.push_back(std::move(node));
  }
  std::ranges::reverse(kept);
  graph.nodes = std::move(kept);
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
