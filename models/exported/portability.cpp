#include <algorithm>
#include <cmath>
#include <limits>

#include <ATen/Context.h>
#include <ATen/autocast_mode.h>

#include <lockstep/models/exported/aliases.h>
#include <lockstep/models/exported/interpreter.h>

namespace lockstep::detail::exported {
namespace {

/// Export drops a `contiguous()` that did nothing for the example, so a `view` after it fails in channels-last. Where
/// nothing writes to the result, `reshape` is the same but for that.
void let_view_copy(Node& node) {
  static const c10::OperatorHandle reshape = c10::Dispatcher::singleton().findSchemaOrThrow("aten::reshape", "");
  if (node.target == "aten.view.default") node.op = reshape;
}

/// In a tensor of no elements a size of -1 could be anything, so it is computed as export noted it.
void resolve_free_size(Node& node, const Graph& graph) {
  const bool is_unflatten = node.target == "aten.unflatten.int";
  if (!is_unflatten && node.target != "aten.view.default" && node.target != "aten.reshape.default") return;
  if (node.outputs.size() != 1 || node.outputs[0] == kNoValue) return;
  node.run = [is_unflatten, result = graph.values[node.outputs[0]].meta.sizes](const Node& self, Stack& stack,
                                                                               const Call& call) {
    if (const at::Tensor& tensor = stack[0].toTensor(); tensor.numel() == 0) {
      const int64_t first = is_unflatten ? c10::maybe_wrap_dim(stack[1].toInt(), tensor.dim()) : 0;
      std::vector<int64_t> sizes = stack.back().toIntVector();
      if (const auto free = std::ranges::find(sizes, -1); free != sizes.end())
        *free = result.at(first + (free - sizes.begin())).evaluate(call.sizes).value_or(-1);
      stack.back() = sizes;
    }
    self.op->callBoxed(stack);
  };
}

/// Strides and offsets that a graph names are those of the export. A parameter now lies within a bucket, and a tensor
/// may be channels-last.
void restore_strides(Node& node, const Graph& graph, bool may_copy) {
  if (!node.op || !(node.target.starts_with("aten.as_strided") || node.is("aten::sym_stride"))) return;
  if (node.inputs[0].kind != Operand::Kind::Value) return;
  node.run = [may_copy, traced = graph.values[node.inputs[0].value].meta](const Node& self, Stack& stack,
                                                                          const Call& call) {
    const auto is_as_traced = [&](const at::Tensor& tensor) {
      for (int64_t axis = 0; axis < tensor.dim() && tensor.numel() > 0; ++axis) {
        if (tensor.size(axis) > 1 && traced.strides.at(axis).evaluate(call.sizes) != tensor.stride(axis)) return false;
      }
      return true;
    };
    if (may_copy && !is_as_traced(stack[0].toTensor())) stack[0] = stack[0].toTensor().contiguous();
    const std::optional<int64_t> traced_offset = traced.offset.evaluate(call.sizes);
    TORCH_CHECK(is_as_traced(stack[0].toTensor()) && traced_offset,
                "the graph relies on the strides that a tensor had at export, and it has others now. Use the same "
                "memory format in both");
    const std::optional<int> offset = self.op->schema().argumentIndexWithName("storage_offset");
    if (offset && !stack[*offset].isNone())
      stack[*offset] = stack[*offset].toInt() - *traced_offset + stack[0].toTensor().storage_offset();
    self.op->callBoxed(stack);
  };
}

bool is_float_limit(const c10::IValue& value) {
  return value.isDouble() && std::abs(value.toDouble()) == std::numeric_limits<float>::max();
}

/// Export turns `finfo(x.dtype).min` into float32's, which overflows where autocast has made `x` narrower.
void follow_type_with_limits(Node& node) {
  if (!node.op || node.run || std::ranges::none_of(node.inputs, is_float_limit, &Operand::constant)) return;
  node.run = [](const Node& self, Stack& stack, const Call&) {
    const c10::ScalarType type = stack[0].isTensor() ? stack[0].toTensor().scalar_type() : at::kFloat;
    const double limit = type == at::kHalf ? static_cast<double>(std::numeric_limits<c10::Half>::max())
                                           : static_cast<double>(std::numeric_limits<c10::BFloat16>::max());
    for (c10::IValue& argument : stack) {
      if ((type == at::kHalf || type == at::kBFloat16) && is_float_limit(argument))
        argument = std::copysign(limit, argument.toDouble());
    }
    self.op->callBoxed(stack);
  };
}

/// Export writes `x.to(device)` with the type that `x` had, which would widen it where autocast has made it narrower.
/// Python's conversions that do name a type call other overloads.
void keep_type_when_moving(Node& node, const Graph& graph) {
  if (node.target != "aten.to.dtype_layout" || node.inputs[0].kind != Operand::Kind::Value) return;
  Operand& type = *node.argument("dtype");
  if (type.constant == c10::IValue(graph.values[node.inputs[0].value].meta.type)) type = {};
}

/// LibTorch gives a float32 LSTM to oneDNN, and autocast then narrows it to a type that the processor may lack. For an
/// input that is narrow already, it first asks whether oneDNN has that type.
void narrow_lstm_early(Node& node) {
  if (node.target != "aten.lstm.input") return;
  node.run = [](const Node& self, Stack& stack, const Call&) {
    const at::Tensor input = stack[0].toTensor();
    if (input.is_cpu() && input.scalar_type() == at::kFloat && at::autocast::is_autocast_enabled(at::kCPU))
      stack[0] = input.to(at::autocast::get_autocast_dtype(at::kCPU));
    self.op->callBoxed(stack);
  };
}

/// `squeeze()` would also drop the rows of a share of one, so it keeps to the dimensions that it dropped at export.
void keep_squeezed_rank(Node& node, const Graph& graph) {
  if (node.target != "aten.squeeze.default" || node.inputs[0].kind != Operand::Kind::Value) return;
  std::vector<int64_t> dropped;
  for (int64_t dimension = 0; const Size& size : graph.values[node.inputs[0].value].meta.sizes) {
    if (size.is_fixed && size.example == 1) dropped.push_back(dimension);
    ++dimension;
  }
  node.run = [dropped](const Node&, Stack& stack, const Call&) { stack = {stack[0].toTensor().squeeze(dropped)}; };
}

/// A functional graph has `copy` for an assignment to a slice, and that has no derivative.
void make_copy_differentiable(Node& node) {
  if (node.target != "aten.copy.default") return;
  node.run = [](const Node&, Stack& stack, const Call&) {
    stack = {stack[0].toTensor().clone().copy_(stack[1].toTensor())};
  };
}

}  // namespace

void make_portable(Graph& graph) {
  const Aliases aliases(graph);
  for (size_t step = 0; step < graph.nodes.size(); ++step) {
    Node& node = graph.nodes[step];
    std::ranges::for_each(node.subgraphs, make_portable);
    const ValueId first = node.inputs.empty() ? kNoValue : node.inputs[0].value;
    const bool may_copy = first != kNoValue && aliases.last_write(first) < step;
    if (may_copy) let_view_copy(node);
    resolve_free_size(node, graph);
    restore_strides(node, graph, may_copy);
    keep_type_when_moving(node, graph);
    narrow_lstm_early(node);
    make_copy_differentiable(node);
    keep_squeezed_rank(node, graph);
    follow_type_with_limits(node);
    // A PyTorch without cuDNN notes that here. LibTorch has its own switch.
    if (Operand* cudnn = node.argument("cudnn_enabled")) *cudnn = Operand::of(at::globalContext().userEnabledCuDNN());
  }
}

}  // namespace lockstep::detail::exported
