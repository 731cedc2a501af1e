#include <lockstep/models/rewrites/links.h>

#include <algorithm>

namespace lockstep::detail::exported {
namespace {

bool is_whole_slice(const Node& node) {
  if (node.target != "aten.slice.Tensor") return false;
  const auto is = [&](const char* name, int64_t bound) {
    return node.argument(name)->is_none() || node.argument(name)->constant == bound;
  };
  return is("start", 0) && is("end", INT64_MAX) && is("step", 1);
}

bool changed_nothing(const Node& conversion, const Graph& graph) {
  if (!conversion.argument("copy")->is(false)) return false;
  const TensorMeta& from = graph.values[conversion.inputs[0].value].meta;
  const TensorMeta& to = graph.values[conversion.outputs[0]].meta;
  return from.type == to.type && from.device == to.device && conversion.argument("memory_format")->is_none();
}

}  // namespace

const Node* Links::maker(const Operand& operand) const {
  const std::optional<size_t> place = tensor(operand) != nullptr ? flow_.pure_maker(operand.value) : std::nullopt;
  return place ? &graph_.nodes[*place] : nullptr;
}

const Node* Links::maker(const Operand& operand, std::string_view name) const {
  const Node* const node = maker(operand);
  return node != nullptr && node->is(name) ? node : nullptr;
}

const Node* Links::inner(const Operand& operand, std::string_view name) const {
  const Node* const node = maker(operand, name);
  return node != nullptr && flow_.uses(operand.value) == 1 ? node : nullptr;
}

Operand Links::behind_no_ops(Operand operand) const {
  for (;;) {
    const Node* const slice = maker(operand, "aten::slice");
    const Node* const conversion = maker(operand, "aten::to");
    if (slice != nullptr && is_whole_slice(*slice)) {
      operand = slice->inputs[0];
    } else if (conversion != nullptr && changed_nothing(*conversion, graph_)) {
      operand = conversion->inputs[0];
    } else {
      return operand;
    }
  }
}

const TensorMeta* Links::tensor(const Operand& operand) const {
  const bool is_tensor =
      operand.kind == Operand::Kind::Value && graph_.values[operand.value].kind == Value::Kind::Tensor;
  return is_tensor ? &graph_.values[operand.value].meta : nullptr;
}

size_t Links::dimensions(const Operand& operand) const {
  const TensorMeta* const meta = tensor(operand);
  return meta != nullptr ? meta->sizes.size() : 0;
}

bool Links::is_linear_layer(const Node& node) const {
  return node.is("aten.linear.default") && dimensions(node.inputs[1]) == 2 && dimensions(node.inputs[2]) <= 1;
}

bool Links::are_alike(const Operand& one, const Operand& other) const {
  const TensorMeta* const first = tensor(one);
  const TensorMeta* const second = tensor(other);
  return first != nullptr && second != nullptr && first->type == second->type &&
         std::ranges::equal(first->sizes, second->sizes, {}, &Size::example, &Size::example);
}

std::optional<double> constant_number(const Operand& operand) {
  c10::IValue number = operand.constant;
  if (number.isTensor() && number.toTensor().defined() && number.toTensor().dim() == 0)
    number = number.toTensor().item();
  return number.isDouble() || number.isInt() ? std::optional(number.toScalar().toDouble()) : std::nullopt;
}

bool is_plain_sum(const Node& node) {
  return node.target == "aten.add.Tensor" && constant_number(*node.argument("alpha")) == 1;
}

bool is_last_axis(const c10::IValue& axis, const TensorMeta& tensor) {
  return !tensor.sizes.empty() && (axis == int64_t{-1} || axis == static_cast<int64_t>(tensor.sizes.size()) - 1);
}

std::optional<int64_t> last_size_of(const TensorMeta& tensor) {
  return !tensor.sizes.empty() && tensor.sizes.back().is_fixed ? tensor.sizes.back().example : std::nullopt;
}

}  // namespace lockstep::detail::exported
