// An activation can be spelt in many ways, so it is known by its values: smooth arithmetic on one tensor is tried on
// numbers across the range, beside each candidate.

#include <algorithm>
#include <ranges>
#include <set>

#include <ATen/ops/allclose.h>
#include <ATen/ops/linspace.h>

#include <lockstep/models/exported/interpreter.h>
#include <lockstep/models/exported/operators.h>
#include <lockstep/models/rewrites/dataflow.h>
#include <lockstep/models/rewrites/rewrites.h>

namespace lockstep::detail::exported {
namespace {

bool is_sigmoidal(const Node& node) {
  return node.is_any({"aten::tanh", "aten::erf", "aten::sigmoid"});
}

bool is_smooth_arithmetic(const Node& node) {
  return is_sigmoidal(node) ||
         node.is_any({"aten::mul", "aten::add", "aten::sub", "aten.div.Tensor", "aten.pow.Tensor_Scalar"});
}

/// Nodes that compute a function of each element of `source`, and of nothing else.
struct Formula {
  ValueId source;
  std::vector<size_t> places;  ///< From the last to the first.
};

/// The shortest that ends with the node at `last` and has an S-shaped curve in it.
std::optional<Formula> formula_ending_at(size_t last, const Graph& graph, const Dataflow& flow) {
  constexpr size_t kMostNodes = 16;
  const c10::ScalarType type = graph.values[graph.nodes[last].outputs[0]].meta.type;
  const auto maker = [&](ValueId id) { return flow.pure_maker(id); };
  std::vector<size_t> places;
  std::set<ValueId> unknowns;
  bool has_curve = false;
  for (std::optional next = last; next && places.size() < kMostNodes && c10::isFloatingType(type);) {
    const Node& node = graph.nodes[*next];
    if (!is_smooth_arithmetic(node)) break;
    places.push_back(*next);
    has_curve = has_curve || is_sigmoidal(node);
    unknowns.erase(node.outputs[0]);
    for (const Operand& input : node.inputs) input.for_each_value([&](ValueId id) { unknowns.insert(id); });
    const auto is_alike = [&](ValueId id) {
      return graph.values[id].kind == Value::Kind::Tensor && graph.values[id].meta.type == type;
    };
    if (unknowns.empty() || !std::ranges::all_of(unknowns, is_alike)) break;
    if (unknowns.size() == 1 && has_curve) return Formula{*unknowns.begin(), places};
    next = maker(*std::ranges::max_element(unknowns, {}, maker));
  }
  return std::nullopt;
}

at::Tensor curve_of(std::vector<Node> nodes, ValueId source) {
  const ValueId result = nodes.back().outputs[0];
  const Graph graph = graph_of(std::move(nodes), {source}, {result});
  const at::Tensor samples = at::linspace(-5.1, 5.2, 101, at::kDouble).sinh();
  return run_graph(graph, {samples}, {at::kCPU, {}, {}}).front().toTensor();
}

/// A node to take the place of the formula's last, if an operator has its curve.
std::optional<Node> operator_for(const Formula& formula, const Graph& graph) {
  std::vector<Node> written;
  for (const size_t place : std::views::reverse(formula.places)) written.push_back(graph.nodes[place]);
  Node fused = written.back();
  const at::Tensor curve = curve_of(std::move(written), formula.source);
  for (const auto& [target, approximation] :
       {std::pair("aten.gelu.default", "tanh"), std::pair("aten.gelu.default", "none"),
        std::pair("aten.silu.default", "")}) {
    std::vector<NamedOperand> arguments{{"self", Operand::of_value(formula.source)}};
    if (*approximation != '\0') arguments.push_back({"approximate", Operand::of(approximation)});
    fused.target = target;
    bind_operator(fused, target, arguments, graph);
    // Within float32's rounding, since constants are often written to only eight places.
    if (curve.scalar_type() == at::kDouble && at::allclose(curve, curve_of({fused}, formula.source), 1e-7, 1e-8))
      return fused;
  }
  return std::nullopt;
}

}  // namespace

int64_t fuse_activations(Graph& graph) {
  const Dataflow flow(graph);
  std::set<size_t> replaced;
  int64_t count = 0;
  for (size_t place = 0; place < graph.nodes.size(); ++place) {
    const std::optional<Formula> formula = flow.is_plain(place) ? formula_ending_at(place, graph, flow) : std::nullopt;
    if (!formula || formula->places.size() == 1 || flow.is_written_from(formula->places.back(), formula->source))
      continue;
    if (std::optional<Node> fused = operator_for(*formula, graph)) {
      graph.nodes[place] = *std::move(fused);
      replaced.insert(formula->places.begin(), formula->places.end());
      ++count;
    }
  }
  remove_unused(graph, replaced);
  return count;
}

}  // namespace lockstep::detail::exported
