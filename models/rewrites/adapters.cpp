// A LoRA ends in `base + linear(narrow, up) * scale`. With the scale on the narrow tensor and the sum within the
// product, the wide result is written once, and backward uses its gradient as it comes.

#include <lockstep/models/rewrites/chains.h>
#include <lockstep/models/rewrites/rewrites.h>

namespace lockstep::detail::exported {
namespace {

at::Tensor add_adapter(at::TensorList inputs, const TensorFunction& written, double scale) {
  const at::Tensor& base = inputs[0];
  const at::Tensor& narrow = inputs[1];
  const at::Tensor& up = inputs[2];
  // A linear layer made `narrow`, so it has the type that autocast gives to products.
  if (base.scalar_type() != narrow.scalar_type() || !base.is_contiguous() || base.dim() < 2 ||
      base.size(-1) != up.size(0) ||
      base.sizes().slice(0, base.dim() - 1) != narrow.sizes().slice(0, narrow.dim() - 1)) {
    return written(inputs);
  }
  return base.flatten(0, -2).addmm(narrow.flatten(0, -2).mul(scale), up.t()).view_as(base);
}

std::optional<Chain> adapter_ending_at(const Node& last, const Links& links) {
  if (!is_plain_sum(last) || !links.are_alike(last.inputs[0], last.inputs[1])) return std::nullopt;
  const Node* const scaled = links.inner(last.inputs[1], "aten.mul.Tensor");
  const Node* const layer = scaled == nullptr ? nullptr : links.inner(scaled->inputs[0], "aten.linear.default");
  if (layer == nullptr || !layer->argument("bias")->is_none()) return std::nullopt;
  const Operand& narrow = layer->inputs[0];
  const Operand& up = layer->inputs[1];
  const std::optional<double> scale = constant_number(scaled->inputs[1]);
  if (!scale || links.maker(narrow, "aten.linear.default") == nullptr) return std::nullopt;
  const TensorMeta& matrix = *links.tensor(up);
  if (!c10::isFloatingType(matrix.type) || matrix.sizes.size() != 2 ||
      matrix.sizes[1].example >= matrix.sizes[0].example)
    return std::nullopt;
  return Chain{{last.inputs[0].value, narrow.value, up.value},
               [scale = *scale](at::TensorList inputs, const TensorFunction& written) {
                 return add_adapter(inputs, written, scale);
               }};
}

}  // namespace

int64_t fuse_adapters(Graph& graph) {
  return fuse_chains(graph, "a fused adapter", adapter_ending_at);
}

}  // namespace lockstep::detail::exported
