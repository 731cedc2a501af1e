#include <lockstep/models/exported/aliases.h>

#include <algorithm>
#include <numeric>

namespace lockstep::detail::exported {
namespace {

/// Norms update their running statistics, although their schemas do not say so.
bool updates_statistics(const Node& node, const std::string& argument) {
  const Operand* flag = node.argument(node.is("aten::instance_norm") ? "use_input_stats" : "training");
  return argument.starts_with("running_") && flag != nullptr && !flag->is(false) &&
         !node.op->schema().name().ends_with("_functional");
}

std::vector<bool> written_inputs(const Node& node) {
  std::vector<bool> is_written(node.inputs.size());
  for (size_t place = 0; node.op && place < is_written.size(); ++place) {
    const c10::Argument& argument = node.op->schema().arguments()[place];
    const c10::AliasInfo* alias = argument.alias_info();
    is_written[place] = (alias != nullptr && alias->isWrite()) || updates_statistics(node, argument.name());
  }
  for (const Graph& subgraph : node.subgraphs) {
    const Aliases inner(subgraph);
    for (size_t back = 1; back <= std::min(is_written.size(), subgraph.inputs.size()); ++back) {
      const ValueId input = subgraph.inputs[subgraph.inputs.size() - back];
      if (input != kNoValue && inner.last_write(input)) is_written[is_written.size() - back] = true;
    }
  }
  return is_written;
}

}  // namespace

Aliases::Aliases(const Graph& graph) : parents_(graph.values.size()), last_writes_(graph.values.size()) {
  std::iota(parents_.begin(), parents_.end(), 0);
  for (const Node& node : graph.nodes) {
    for (size_t place = 0; node.op && place < node.inputs.size(); ++place) {
      if (node.op->schema().arguments()[place].alias_info() == nullptr) continue;
      for (const ValueId output : node.outputs) {
        if (output == kNoValue) continue;
        node.inputs[place].for_each_value([&](ValueId input) { parents_[root_of(output)] = root_of(input); });
      }
    }
  }
  for (size_t step = 0; step < graph.nodes.size(); ++step) {
    const std::vector<bool> is_written = written_inputs(graph.nodes[step]);
    for (size_t place = 0; place < is_written.size(); ++place) {
      if (!is_written[place]) continue;
      graph.nodes[step].inputs[place].for_each_value([&](ValueId input) { last_writes_[root_of(input)] = step; });
    }
  }
}

ValueId Aliases::root_of(ValueId value) const {
  while (parents_[value] != value) value = parents_[value] = parents_[parents_[value]];
  return value;
}

}  // namespace lockstep::detail::exported
