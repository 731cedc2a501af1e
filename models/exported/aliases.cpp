#include <lockstep/models/exported/aliases.h>

#include <algorithm>
#include <array>
#include <map>
#include <numeric>

namespace lockstep::detail::exported {
namespace {

/// Norms update their running statistics, although their schemas do not say so.
bool updates_statistics(const Node& node, size_t input) {
  const Operand* flag = node.argument(node.is("aten::instance_norm") ? "use_input_stats" : "training");
  return node.op->schema().arguments()[input].name().starts_with("running_") && flag != nullptr && !flag->is(false) &&
         !node.op->schema().name().ends_with("_functional");
}

/// These return their first input, or views of it, although their schemas do not say so.
bool may_return_first_input(const Node& node) {
  constexpr auto kDropouts = std::to_array<std::string_view>(
      {"aten::dropout", "aten::feature_dropout", "aten::alpha_dropout", "aten::feature_alpha_dropout"});
  constexpr auto kOfOne = std::to_array<std::string_view>({"aten::einsum", "aten::cartesian_prod"});
  constexpr auto kOthers = std::to_array<std::string_view>(
      {"aten::_add_batch_dim", "aten::_remove_batch_dim", "aten::_reshape_from_tensor", "aten::_unsafe_view",
       "aten::atleast_1d", "aten::atleast_2d", "aten::atleast_3d", "aten::broadcast_tensors", "aten::conj_physical",
       "aten::data", "aten::lift", "aten::meshgrid", "aten::sum_to_size", "aten::to_dense", "aten::type_as",
       "aten::unsafe_chunk", "aten::unsafe_split", "aten::unsafe_split_with_sizes"});
  const std::string& name = node.op->schema().name();
  if (std::ranges::count(kDropouts, name) > 0) {
    const c10::IValue& rate = node.argument("p")->constant;
    return !node.argument("train")->is(true) || !rate.isDouble() || rate.toDouble() == 0;
  }
  if (std::ranges::count(kOfOne, name) > 0) return node.argument("tensors")->elements.size() == 1;
  return std::ranges::count(kOthers, name) > 0;
}

/// Calls `visit` on each of the subgraph's inputs, and the node's input that it comes from.
void for_each_passed(const Node& node, const Graph& subgraph,
                     const std::function<void(ValueId, const Operand&)>& visit) {
  for (size_t back = 1; back <= std::min(node.inputs.size(), subgraph.inputs.size()); ++back) {
    const ValueId inner = subgraph.inputs[subgraph.inputs.size() - back];
    if (inner != kNoValue) visit(inner, node.inputs[node.inputs.size() - back]);
  }
}

}  // namespace

bool writes_to(const Node& node, size_t input) {
  const c10::AliasInfo* alias = node.op ? node.op->schema().arguments()[input].alias_info() : nullptr;
  return alias != nullptr && alias->isWrite();
}

Aliases::Aliases(const Graph& graph) : parents_(graph.values.size()), writes_(graph.values.size()) {
  std::iota(parents_.begin(), parents_.end(), 0);
  std::vector<std::pair<size_t, ValueId>> written;
  for (size_t place = 0; place < graph.nodes.size(); ++place) {
    const Node& node = graph.nodes[place];
    const auto note_write = [&](ValueId id) { written.emplace_back(place, id); };
    join_results(node);
    for (size_t input = 0; node.op && input < node.inputs.size(); ++input) {
      if (writes_to(node, input) || updates_statistics(node, input)) node.inputs[input].for_each_value(note_write);
    }
    for (const Graph& subgraph : node.subgraphs) {
      const Aliases inner(subgraph);
      join_results(node, subgraph, inner);
      for_each_passed(node, subgraph, [&](ValueId id, const Operand& given) {
        if (inner.last_write(id)) given.for_each_value(note_write);
      });
    }
  }
  for (const auto& [place, id] : written) writes_[root_of(id)].push_back(place);
}

void Aliases::join(ValueId output, const Operand& input) {
  if (output != kNoValue) input.for_each_value([&](ValueId id) { parents_[root_of(output)] = root_of(id); });
}

void Aliases::join_results(const Node& node) {
  const bool returns_input = node.op ? may_return_first_input(node) : node.target.ends_with("_batch_dim");
  for (size_t place = 0; place < node.outputs.size(); ++place) {
    for (size_t input = 0; node.op && input < node.inputs.size(); ++input) {
      if (node.op->schema().arguments()[input].alias_info() != nullptr) join(node.outputs[place], node.inputs[input]);
    }
    if (returns_input) {
      const Operand* list = node.argument("tensors");
      join(node.outputs[place],
           list != nullptr && place < list->elements.size() ? list->elements[place] : node.inputs[0]);
    }
    // A loop may end before its first turn.
    if (node.target.ends_with(".while_loop") && place < node.inputs.size())
      join(node.outputs[place], node.inputs[place]);
  }
}

/// A subgraph's results may share memory with its inputs, and with each other.
void Aliases::join_results(const Node& node, const Graph& subgraph, const Aliases& inner) {
  if (subgraph.outputs.size() != node.outputs.size()) return;
  std::multimap<ValueId, Operand> outside;
  for_each_passed(node, subgraph, [&](ValueId id, const Operand& given) { outside.emplace(inner.root_of(id), given); });
  for (size_t place = 0; place < node.outputs.size(); ++place) {
    if (subgraph.outputs[place].value == kNoValue) continue;
    const ValueId root = inner.root_of(subgraph.outputs[place].value);
    for (auto [same, end] = outside.equal_range(root); same != end; ++same) join(node.outputs[place], same->second);
    if (!outside.contains(root)) outside.emplace(root, Operand::of_value(node.outputs[place]));
  }
}

ValueId Aliases::root_of(ValueId value) const {
  while (parents_[value] != value) value = parents_[value] = parents_[parents_[value]];
  return value;
}

}  // namespace lockstep::detail::exported
