#include <lockstep/models/rewrites/dataflow.h>

namespace lockstep::detail::exported {

Dataflow::Dataflow(const Graph& graph) : aliases_(graph), makers_(graph.values.size()), uses_(graph.values.size()) {
  const auto use = [&](ValueId id) { ++uses_[id]; };
  int64_t vmap_depth = 0;
  for (size_t place = 0; place < graph.nodes.size(); ++place) {
    const Node& node = graph.nodes[place];
    if (node.target.ends_with("_vmap_increment_nesting")) ++vmap_depth;
    if (node.target.ends_with("_vmap_decrement_nesting")) --vmap_depth;
    const bool gives_tensor = node.outputs.size() == 1 && node.outputs[0] != kNoValue &&
                              graph.values[node.outputs[0]].kind == Value::Kind::Tensor;
    is_plain_.push_back(gives_tensor && vmap_depth == 0 && node.op && !node.run && node.target.starts_with("aten."));
    if (is_plain_.back()) makers_[node.outputs[0]] = place;
    for (const Operand& input : node.inputs) input.for_each_value(use);
  }
  for (const Operand& output : graph.outputs) output.for_each_value(use);
}

std::optional<size_t> Dataflow::pure_maker(ValueId value) const {
  return aliases_.last_write(value) ? std::nullopt : makers_[value];
}

}  // namespace lockstep::detail::exported
