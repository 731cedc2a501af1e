#include <set>

#include <lockstep/core/digest.h>
#include <lockstep/core/text.h>
#include <lockstep/models/exported/aliases.h>
#include <lockstep/models/exported/program.h>
#include <lockstep/torch_internals/deferred_tensor.h>

namespace lockstep::detail::exported {
namespace {

/// For each of a graph's values, the digest of how it is computed.
using Derivations = std::vector<std::string>;

std::string constant_text(const c10::IValue& constant) {
  if (!constant.isTensor()) return concat(constant);
  return constant.toTensor().defined() ? concat(c10::IValue(constant.toTensor().item())) : "None";
}

std::string operand_text(const Operand& operand, const Derivations& known) {
  if (operand.kind == Operand::Kind::Constant) return constant_text(operand.constant);
  if (operand.kind == Operand::Kind::Device) return "the device";
  if (operand.value != kNoValue) return known[operand.value];
  Digest elements;
  for (const Operand& element : operand.elements) elements.add(operand_text(element, known));
  return elements.text();
}

std::string digest_from(const Graph& graph, Derivations known);

Digest node_digest(const Node& node, const Derivations& known) {
  Digest digest;
  digest.add(node.target);
  // Export asks any of the tensors that have a size for it.
  if (node.is("aten::sym_size")) return digest;
  for (size_t place = 0; place < node.inputs.size(); ++place) {
    const std::string text = operand_text(node.inputs[place], known);
    // A later LibTorch may give the operator more arguments.
    const bool has_schema = node.op && place < node.op->schema().arguments().size();
    const auto usual = has_schema ? node.op->schema().arguments()[place].default_value() : std::nullopt;
    if (!usual || constant_text(*usual) != text) digest.add(static_cast<int64_t>(place)).add(text);
  }
  for (const Graph& subgraph : node.subgraphs) {
    Derivations inputs(subgraph.values.size());
    for (int64_t place = 0; const ValueId input : subgraph.inputs) {
      if (input != kNoValue) inputs[input] = concat("input ", place++);
    }
    digest.add(digest_from(subgraph, std::move(inputs)));
  }
  return digest;
}

/// `known` has the graph's inputs.
std::string digest_from(const Graph& graph, Derivations known) {
  std::multiset<std::string> effects;
  for (const Node& node : graph.nodes) {
    Digest digest = node_digest(node, known);
    if (!node.subgraphs.empty() || (node.op && node.op->schema().is_mutable())) effects.insert(digest.text());
    for (const ValueId output : node.outputs) {
      digest.add("and the next");
      if (output != kNoValue) known[output] = digest.text();
    }
  }
  Digest whole;
  for (const std::string& effect : effects) whole.add(effect);
  for (const Operand& output : graph.outputs) whole.add(operand_text(output, known));
  return whole.text();
}

}  // namespace

std::string graph_digest(const Program& program) {
  const Graph& graph = program.graph;
  const Aliases aliases(graph);
  Derivations inputs(graph.values.size());
  for (const UserInput& input : program.check.inputs()) inputs[graph.inputs[input.place]] = "input " + input.path;
  for (const HeldInput& held : program.held) {
    const ValueId input = graph.inputs[held.place];
    const bool is_saved = held.kind == HeldInput::Kind::Parameter || held.kind == HeldInput::Kind::Buffer ||
                          aliases.last_write(input).has_value();
    inputs[input] = is_saved ? held.name : Digest().add(with_memory(held.tensor)).text();
  }
  return digest_from(graph, std::move(inputs));
}

}  // namespace lockstep::detail::exported
