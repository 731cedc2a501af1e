// Between the layer and its loss, a model may cut and reshape the rows of its logits, convert them, scale them and cap
// them. The cuts and shapes are moved to the layer's input, and the rest goes into an OutputLayer.

#include <algorithm>
#include <memory>
#include <ranges>

#include <lockstep/kernels/linear_cross_entropy.h>
#include <lockstep/models/exported/operators.h>
#include <lockstep/models/rewrites/cross_entropy.h>
#include <lockstep/models/rewrites/host_slice.h>
#include <lockstep/models/rewrites/links.h>
#include <lockstep/models/rewrites/rewrites.h>
#include <lockstep/torch_internals/host_copy.h>

namespace lockstep::detail::exported {
namespace {

/// The nodes from a linear layer to its cross entropy.
struct PathOfLogits {
  size_t linear;
  std::vector<size_t> moving_rows;
  std::vector<size_t> changing_values;
  OutputLayer constants;
};

/// By which the node multiplies its first input.
std::optional<double> constant_factor_of(const Node& node) {
  if (!node.is_any({"aten::mul", "aten::div"}) || node.inputs.size() != 2) return std::nullopt;
  const std::optional<double> number = constant_number(node.inputs[1]);
  return number && node.is("aten::div") ? 1 / *number : number;
}

/// For a node whose result has all the classes of its input, as its last dimension.
bool only_moves_rows(const Node& node, const TensorMeta& input) {
  if (node.is_any({"aten::slice", "aten::narrow", "aten::select"})) {
    const c10::IValue& axis = node.argument("dim")->constant;
    return axis.isInt() && !is_last_axis(axis, input);
  }
  return node.is_any({"aten.view.default", "aten::reshape", "aten::flatten"});
}

/// Follows the logits back from the cross entropy at `loss`. Nothing else may read more of them than a size.
std::optional<PathOfLogits> path_to(size_t loss, const Graph& graph, const Links& links) {
  constexpr int64_t kFewestClasses = 128;
  const Dataflow& flow = links.flow();
  ValueId logits = graph.nodes[loss].inputs[0].value;
  const TensorMeta& last = graph.values[logits].meta;
  if (last.sizes.size() != 2 || last_size_of(last) < kFewestClasses) return std::nullopt;
  PathOfLogits path{};
  for (;;) {
    const auto reads_size = [&](const Node& node) {
      return node.is("aten::sym_size") && node.inputs[0].value == logits;
    };
    const std::optional<size_t> place = flow.pure_maker(logits);
    if (!place || flow.uses(logits) != 1 + std::ranges::count_if(graph.nodes | std::views::drop(*place), reads_size))
      return std::nullopt;
    const Node& node = graph.nodes[*place];
    if (node.inputs.empty() || links.tensor(node.inputs[0]) == nullptr) return std::nullopt;
    logits = node.inputs[0].value;
    const TensorMeta& input = graph.values[logits].meta;
    if (!c10::isFloatingType(input.type) || input.device != last.device) return std::nullopt;
    if (links.is_linear_layer(node)) {
      path.linear = *place;
      return c10::promoteTypes(input.type, at::kFloat) == last.type ? std::optional(path) : std::nullopt;
    }
    if (last_size_of(input) != last_size_of(last)) return std::nullopt;
    if (only_moves_rows(node, input)) {
      path.moving_rows.push_back(*place);
      continue;
    }
    if (const std::optional<double> factor = constant_factor_of(node)) {
      path.constants.scale *= *factor;
    } else if (node.is("aten::tanh") && !path.constants.cap) {
      path.constants.cap = std::exchange(path.constants.scale, 1);
    } else if (!node.is_any({"aten::to", "aten::_to_copy", "aten::contiguous", "aten::clone", "aten::alias",
                             "aten::slice"})) {  // Such a slice takes all classes.
      return std::nullopt;
    }
    path.changing_values.push_back(*place);
  }
}

/// Makes the path carry the layer's input in the place of its logits.
void carry_features(const PathOfLogits& path, Graph& graph) {
  const Size width = graph.values[graph.nodes[path.linear].inputs[0].value].meta.sizes.back();
  for (const size_t place : path.moving_rows) {
    Node& node = graph.nodes[place];
    if (!node.is_any({"aten::view", "aten::reshape"})) continue;
    Operand& sizes = node.inputs[1];
    if (sizes.kind == Operand::Kind::List) {
      sizes.elements.back() = Operand::of(*width.example);
    } else {
      std::vector<int64_t> numbers = sizes.constant.toIntVector();
      numbers.at(numbers.size() - 1) = *width.example;
      sizes = Operand::of(numbers);
    }
  }
  std::vector<size_t> idle = path.changing_values;
  idle.push_back(path.linear);
  for (const size_t place : idle) {
    Node& node = graph.nodes[place];
    node.target = "aten.alias.default";
    bind_operator(node, node.target, {{"self", node.inputs[0]}}, graph);
  }
  idle.insert(idle.end(), path.moving_rows.begin(), path.moving_rows.end());
  for (const size_t place : idle) graph.values[graph.nodes[place].outputs[0]].meta.sizes.back() = width;
}

/// The result of a graph for the host's copies of `sources`. Undefined if it lacks one.
at::Tensor targets_on_host(const Graph& graph, Stack sources) try {
  for (c10::IValue& source : sources) {
    if (source.isTensor()) source = host_copy_of(source.toTensor());
    if (source.isTensor() && !source.toTensor().defined()) return {};
  }
  return run_on_host(graph, std::move(sources)).at(0).toTensor();
} catch (const c10::Error&) {
  return {};  // The model's own graph has been made to bear more, such as a share of no rows.
}

/// Its inputs are the features, the weight, the bias, the targets, and what the host computes those from.
Node joined_node(size_t place, const PathOfLogits& path, const Operand& weight, const Graph& graph,
                 const HostSlicer& slicer) {
  const Node& loss = graph.nodes[place];
  Node node{.target = "a linear layer with its cross entropy",
            .origin = loss.origin,
            .block = loss.block,
            .inputs = {loss.inputs[0], weight, *graph.nodes[path.linear].argument("bias"), loss.inputs[1]},
            .outputs = loss.outputs};
  const auto first_source = std::ssize(node.inputs);
  std::shared_ptr<const Graph> on_host;
  const std::optional<HostSlice> slice = slicer.slice_for({loss.inputs[1].value});
  if (slice && slice->places.upper_bound(place) == slice->places.end()) {
    on_host = std::make_shared<Graph>(slicer.graph_for(*slice, {loss.inputs[1].value}));
    for (const std::set<ValueId>* sources : {&slice->inputs, &slice->constants, &slice->shapes})
      std::ranges::transform(*sources, std::back_inserter(node.inputs), Operand::of_value);
  }
  node.run = [on_host, first_source, constants = path.constants,
              ignored = loss.argument("ignore_index")->constant.toInt()](const Node&, Stack& stack, const Call&) {
    OutputLayer layer = constants;
    layer.weight = stack[1].toTensor();
    if (stack[2].isTensor()) layer.bias = stack[2].toTensor();
    const at::Tensor targets = stack[3].toTensor();
    at::Tensor known = host_copy_of(targets);
    if (!known.defined() && on_host) known = targets_on_host(*on_host, {stack.begin() + first_source, stack.end()});
    stack = {mean_linear_cross_entropy(stack[0].toTensor(), layer, targets, known, ignored)};
  };
  return node;
}

}  // namespace

int64_t join_output_layers(Graph& graph, const std::vector<HeldInput>& held) {
  int64_t count = 0;
  std::set<size_t> widenings;
  for (size_t place = 0; place < graph.nodes.size(); ++place) {
    const Node& loss = graph.nodes[place];
    if (!is_plain_mean_cross_entropy(loss) || !loss.argument("ignore_index")->constant.isInt()) continue;
    const Links links(graph);
    const Dataflow& flow = links.flow();
    if (!flow.is_plain(place) || links.tensor(loss.inputs[1])->type != at::kLong) continue;
    const std::optional<PathOfLogits> path = path_to(place, graph, links);
    if (!path) continue;
    const Node& linear = graph.nodes[path->linear];
    if (flow.is_input_written_from(path->linear, linear) || !last_size_of(*links.tensor(linear.inputs[0]))) continue;

    Operand weight = linear.inputs[1];
    if (const Node* const conversion = links.maker(weight, "aten.to.dtype");
        conversion != nullptr && c10::isReducedFloatingType(links.tensor(conversion->inputs[0])->type)) {
      widenings.insert(*flow.maker(weight.value));
      weight = conversion->inputs[0];
    }
    graph.nodes[place] = joined_node(place, *path, weight, graph, HostSlicer(graph, flow, held));
    carry_features(*path, graph);
    ++count;
  }
  remove_unused(graph, widenings);
  return count;
}

}  // namespace lockstep::detail::exported
