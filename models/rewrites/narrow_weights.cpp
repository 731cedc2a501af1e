// A graph that keeps a weight in 16 bits widens it before each use, and autograd would hold every such copy until
// backward. Here the conversion passes a frozen weight on as it is, and each node that reads it widens what it needs.
// A weight that is trained is widened as written, so that its gradient is summed in float32.

#include <array>
#include <map>
#include <set>

#include <ATen/autocast_mode.h>
#include <ATen/ops/empty_like.h>
#include <torch/csrc/autograd/custom_function.h>

#include <lockstep/core/autocast.h>
#include <lockstep/core/error.h>
#include <lockstep/kernels/narrow_product.h>
#include <lockstep/models/rewrites/links.h>
#include <lockstep/models/rewrites/rewrites.h>
#include <lockstep/torch_internals/deferred_tensor.h>
#include <lockstep/torch_internals/tensors.h>

namespace lockstep::detail::exported {
namespace {

bool is_narrow(at::ScalarType type) {
  return type == at::kBFloat16 || type == at::kHalf;
}

bool is_still_narrow(const c10::IValue& weight) {
  return is_narrow(weight.toTensor().scalar_type());
}

int64_t edits_of(const at::Tensor& weight) {
  return weight.is_inference() ? 0 : version_of(weight);
}

void check_unchanged(const at::Tensor& weight, int64_t edits) {
  if (edits_of(weight) != edits) fail("a frozen weight was changed between its forward and backward passes");
}

/// Keeps only the weight, and not as a saved tensor, for which a recomputed block would run this product again.
struct FrozenProduct : torch::autograd::Function<FrozenProduct> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& input,
                            const at::Tensor& weight, const std::optional<at::Tensor>& bias) {
    context->saved_data["weight"] = weight;
    context->saved_data["edits"] = edits_of(weight);
    context->saved_data["trains_bias"] = bias && bias->requires_grad();
    const Autocast off(input.device(), Precision::Float32);
    return narrow_product(input, weight, bias.value_or(at::Tensor()));
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& gradients) {
    const at::Tensor weight = context->saved_data["weight"].toTensor();
    check_unchanged(weight, context->saved_data["edits"].toInt());
    return {context->needs_input_grad(0) ? apply(gradients[0], weight.t(), std::optional<at::Tensor>()) : at::Tensor(),
            {},
            context->saved_data["trains_bias"].toBool() ? gradients[0].sum(0) : at::Tensor()};
  }
};

/// `input` times a frozen matrix, plus any `bias`, over the last dimension.
at::Tensor frozen_product(at::Tensor input, const at::Tensor& weight, std::optional<at::Tensor> bias) {
  if (const c10::DeviceType device = input.device().type(); at::autocast::is_autocast_enabled(device)) {
    input = input.to(at::autocast::get_autocast_dtype(device));
    if (bias) bias = bias->to(input.scalar_type());
  }
  if (input.dim() == 2) return FrozenProduct::apply(input, weight, bias);
  std::vector<int64_t> sizes = input.sizes().vec();
  sizes.back() = weight.size(1);
  return FrozenProduct::apply(input.unsqueeze(0).flatten(0, -2), weight, bias).view(sizes);
}

/// An operator that multiplies by a matrix, and the places of its arguments.
struct ProductOperator {
  std::string_view target;
  size_t input;
  size_t weight;
  std::optional<size_t> bias = std::nullopt;
  bool transposes = false;

  void operator()(const Node& node, Stack& stack, const Call& /*call*/) const {
    if (!is_still_narrow(stack[weight])) return node.op->callBoxed(stack);
    const at::Tensor& matrix = stack[weight].toTensor();
    stack = {frozen_product(stack[input].toTensor(), transposes ? matrix.t() : matrix,
                            bias ? stack[*bias].toOptional<at::Tensor>() : std::nullopt)};
  }
};

constexpr auto kProductOperators = std::to_array<ProductOperator>({{"aten.linear.default", 0, 1, 2, true},
                                                                   {"aten.addmm.default", 1, 2, 0},
                                                                   {"aten.mm.default", 0, 1},
                                                                   {"aten.matmul.default", 0, 1}});

void widen_if_trained(const Node& node, Stack& stack, const Call& /*call*/) {
  const bool is_trained = stack[0].toTensor().requires_grad() && c10::GradMode::is_enabled();
  if (is_trained || !is_still_narrow(stack[0])) return node.op->callBoxed(stack);
  stack.resize(1);
}

/// The copy has memory only while an operator uses it, and is made again in backward.
void widen_on_use(const Node& node, Stack& stack, const Call& /*call*/) {
  if (!is_still_narrow(stack[0]) || !c10::GradMode::is_enabled()) return node.op->callBoxed(stack);
  const at::Tensor weight = stack[0].toTensor();
  at::Tensor first = weight.to(at::kFloat);
  const auto load = [first, weight, edits = edits_of(weight)]() mutable {
    if (first.defined()) return std::exchange(first, {});
    check_unchanged(weight, edits);
    return at::empty_like(weight, at::kFloat).copy_(weight);  // Within autocast, `to` may give a deferred tensor.
  };
  stack = {loaded_on_use(TensorLayout::of(first), weight.device(), load)};
}

/// For an operator that only copies some elements of a weight.
void widen_result(const Node& node, Stack& stack, const Call& /*call*/) {
  node.op->callBoxed(stack);
  stack[0] = stack[0].toTensor().to(at::kFloat);
}

class NarrowWeights {
 public:
  NarrowWeights(Graph& graph, const std::vector<HeldInput>& held) : graph_(graph), links_(graph) {
    for (const HeldInput& input : held) held_.insert(graph.inputs[input.place]);
  }

  int64_t rewrite() {
    int64_t count = 0;
    for (size_t place = 0; place < graph_.nodes.size(); ++place) {
      Node& node = graph_.nodes[place];
      const bool is_plain = links_.flow().is_plain(place);
      if (is_plain && widens_weight(node)) {
        conversions_.emplace(node.outputs[0], node);
        node.run = widen_if_trained;
        ++count;
      } else {
        const Operand* const taken = is_plain ? take_narrow(node) : nullptr;
        for (Operand& input : node.inputs) {
          if (&input != taken) widen(input, is_plain ? &node : nullptr);
        }
      }
      nodes_.push_back(std::move(node));
    }
    for (Operand& output : graph_.outputs) widen(output, nullptr);
    graph_.nodes = std::move(nodes_);
    return count;
  }

 private:
  [[nodiscard]] bool widens_weight(const Node& node) const {
    if (node.target != "aten.to.dtype" || !held_.contains(node.inputs[0].value)) return false;
    return links_.dimensions(node.inputs[0]) >= 2 && is_narrow(graph_.values[node.inputs[0].value].meta.type) &&
           graph_.values[node.outputs[0]].meta.type == at::kFloat && node.argument("memory_format")->is_none() &&
           links_.flow().writes(node.outputs[0]).empty();
  }

  [[nodiscard]] bool suits(const ProductOperator& product, const Node& node) const {
    if (node.target != product.target) return false;
    const auto is_one = [&](const char* name) { return !node.argument(name) || node.argument(name)->constant == 1; };
    const Operand& weight = node.inputs[product.weight];
    return conversions_.contains(weight.value) && links_.dimensions(weight) == 2 && is_one("alpha") && is_one("beta") &&
           (!product.bias || node.inputs[*product.bias].is_none() ||
            links_.dimensions(node.inputs[*product.bias]) == 1);
  }

  /// Lets the node read one of its arguments in 16 bits, if it can, and returns that.
  const Operand* take_narrow(Node& node) {
    for (const ProductOperator& product : kProductOperators) {
      if (!suits(product, node)) continue;
      node.run = product;
      return &node.inputs[product.weight];
    }
    if (node.inputs.empty() || !conversions_.contains(node.inputs[0].value)) return nullptr;
    if (node.is_any({"aten::select", "aten::slice", "aten::t", "aten::transpose", "aten::permute"})) {
      conversions_.emplace(node.outputs[0], conversions_.at(node.inputs[0].value));
    } else if (node.is_any({"aten::embedding", "aten::index", "aten::index_select"})) {
      node.run = widen_result;
    } else {
      return nullptr;
    }
    return node.inputs.data();
  }

  /// Puts a conversion before what needs float32. Only a plain `reader` that makes no view gets a deferred copy, since
  /// each use of any part of that widens it all.
  void widen(Operand& operand, const Node* reader) {
    for (Operand& element : operand.elements) widen(element, reader);
    const auto conversion = conversions_.find(operand.value);
    if (conversion == conversions_.end()) return;
    const bool defers = reader != nullptr && !links_.flow().may_share_memory(reader->outputs[0], operand.value);
    const auto [wide, is_new] = widened_.try_emplace({operand.value, defers});
    if (is_new) {
      wide->second = graph_.add_value(graph_.values[operand.value]);
      Node& node = nodes_.emplace_back(conversion->second);
      node.inputs[0] = operand;
      node.outputs = {wide->second};
      node.block.clear();
      if (defers) node.run = widen_on_use;
    }
    operand.value = wide->second;
  }

  Graph& graph_;
  const Links links_;
  std::set<ValueId> held_;

  /// For each value that may now be narrow, the conversion that it comes from, as written.
  std::map<ValueId, Node> conversions_;

  std::map<std::pair<ValueId, bool>, ValueId> widened_;
  std::vector<Node> nodes_;
};

}  // namespace

int64_t keep_weights_narrow(Graph& graph, const std::vector<HeldInput>& held) {
  return NarrowWeights(graph, held).rewrite();
}

}  // namespace lockstep::detail::exported
