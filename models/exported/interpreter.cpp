#include <lockstep/models/exported/interpreter.h>

#include <algorithm>
#include <ranges>
#include <unordered_map>

#include <lockstep/core/error.h>
#include <lockstep/models/recompute.h>
#include <lockstep/torch_internals/operator_arguments.h>
#include <lockstep/torch_internals/tensors.h>
#include <lockstep/torch_internals/vmap.h>

namespace lockstep::detail::exported {
namespace {

/// A recomputed block's values, which are few of the graph's.
using BlockValues = std::unordered_map<ValueId, c10::IValue>;

template <class Values>
c10::IValue value_of(const Operand& operand, Values& values, const Call& call) {
  switch (operand.kind) {
    case Operand::Kind::Constant:
      return operand.constant;
    case Operand::Kind::Value:
      return values[operand.value];
    case Operand::Kind::ValueAsTensor:
      return wrapped_number(values[operand.value].toScalar());
    case Operand::Kind::ValueAsFloat:
      return values[operand.value].toScalar().toDouble();
    case Operand::Kind::Device:
      return call.device;
    case Operand::Kind::List:
    case Operand::Kind::Dict:
      break;
  }
  const c10::TypePtr type = operand.element_type ? operand.element_type : c10::AnyType::get();
  if (operand.kind == Operand::Kind::Dict) {
    BoxedDict dict(c10::StringType::get(), type);
    for (size_t key = 0; key < operand.elements.size(); key += 2)
      dict.insert(operand.elements[key].constant, value_of(operand.elements[key + 1], values, call));
    return dict;
  }
  BoxedList list(type);
  list.reserve(operand.elements.size());
  for (const Operand& element : operand.elements) list.push_back(value_of(element, values, call));
  return list;
}

template <class Values>
void store_results(const Node& node, Stack& results, Values& values) {
  size_t count = 0;
  const auto store = [&](c10::IValue result) {
    if (count < node.outputs.size() && node.outputs[count] != kNoValue) values[node.outputs[count]] = std::move(result);
    ++count;
  };
  for (c10::IValue& result : results) {
    if (result.isList()) {
      std::ranges::for_each(result.toListRef(), store);
    } else {
      store(std::move(result));
    }
  }
  if (count != node.outputs.size() && !(count == 0 && node.outputs == std::vector{kNoValue})) {
    fail(node.describe(), " gave ", count, " results, and the graph was exported for ", node.outputs.size());
  }
}

template <class Values>
void run_nodes(const Graph& graph, size_t first, size_t end, Values& values, const Call& call) {
  Stack stack;
  for (size_t place = first; place < end; ++place) {
    const Node& node = graph.nodes[place];
    try {
      for (const Operand& input : node.inputs) stack.push_back(value_of(input, values, call));
      node.run ? node.run(node, stack, call) : node.op->callBoxed(stack);
    } catch (c10::Error& error) {
      error.add_context("in " + node.describe());
      throw;
    }
    store_results(node, stack, values);
    stack.clear();
    for (const ValueId id : node.last_uses) values[id] = {};
  }
}

void run_recomputed_nodes(const Graph& graph, const RecomputedNodes& nodes, Stack& values, const Call& call) {
  Stack inputs;
  for (const ValueId id : nodes.inputs) inputs.push_back(std::exchange(values[id], {}));
  const auto run = [&graph, &nodes, call](const Stack& given) {
    const VmapScope vmap;
    BlockValues own;
    for (size_t place = 0; place < given.size(); ++place) own[nodes.inputs[place]] = given[place];
    run_nodes(graph, nodes.first, nodes.end, own, call);
    return own;
  };
  for (auto& [id, still_needed] : recompute(run, std::move(inputs))) {
    if (!still_needed.isNone()) values[id] = std::move(still_needed);
  }
}

}  // namespace

void plan_lifetimes(Graph& graph) {
  std::vector<bool> is_needed_later(graph.values.size());
  for (const Operand& output : graph.outputs) output.for_each_value([&](ValueId id) { is_needed_later[id] = true; });
  for (Node& node : std::views::reverse(graph.nodes)) {
    node.last_uses.clear();
    const auto use = [&](ValueId id) {
      if (id == kNoValue || is_needed_later[id]) return;
      is_needed_later[id] = true;
      node.last_uses.push_back(id);
    };
    std::ranges::for_each(node.outputs, use);
    for (const Operand& input : node.inputs) input.for_each_value(use);
    std::ranges::for_each(node.subgraphs, plan_lifetimes);
  }
}

Stack run_graph(const Graph& graph, Stack inputs, const Call& call) {
  if (inputs.size() != graph.inputs.size())
    fail("the graph is damaged: a part takes ", graph.inputs.size(), " inputs, and is given ", inputs.size());
  Stack values(graph.values.size());
  for (size_t place = 0; place < inputs.size(); ++place) {
    if (graph.inputs[place] != kNoValue) values[graph.inputs[place]] = std::move(inputs[place]);
  }

  size_t done = 0;
  for (const RecomputedNodes& nodes : graph.recomputed) {
    run_nodes(graph, std::exchange(done, nodes.end), nodes.first, values, call);
    run_recomputed_nodes(graph, nodes, values, call);
  }
  run_nodes(graph, done, graph.nodes.size(), values, call);
  Stack stack;
  for (const Operand& output : graph.outputs) stack.push_back(value_of(output, values, call));
  return stack;
}

}  // namespace lockstep::detail::exported
