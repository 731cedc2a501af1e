#include <lockstep/kernels/fusions.h>

#include <algorithm>

#include <ATen/ExpandUtils.h>
#include <ATen/ops/rms_norm.h>
#include <torch/csrc/autograd/custom_function.h>

#include <lockstep/kernels/replacements.h>
#include <lockstep/kernels/row_fusion.h>
#include <lockstep/torch_internals/tensors.h>

namespace lockstep::detail {
namespace {

/// `at::rms_norm` has a kernel of its own there. With another type or layout, its result would have another too.
bool suits_a_gpus_norm(const at::Tensor& input) {
  return !input.is_cpu() && input.scalar_type() == at::kFloat && input.is_contiguous() && input.numel() > 0;
}

bool suits_rotation_by_halves(const at::Tensor& x, const at::Tensor& cosines, const at::Tensor& sines) {
  return cosines.sizes() == sines.sizes() && cosines.dtype() == sines.dtype() && sines.dim() > 0 && x.numel() > 0 &&
         at::is_expandable_to(sines.sizes(), x.sizes()) && sines.size(-1) == x.size(-1) && !cosines.requires_grad() &&
         !sines.requires_grad() && x.is_floating_point() && !has_tangent(x) && !has_tangent(cosines) &&
         !has_tangent(sines);
}

/// Three of ATen's kernels each way, on any device and in any precision. Its gradient is the `transposed` rotation.
struct RotationByHalves : torch::autograd::Function<RotationByHalves> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& x, const at::Tensor& cosines,
                            const at::Tensor& sines, bool transposed) {
    context->save_for_backward({cosines, sines});
    context->saved_data["transposed"] = transposed;
    at::Tensor result = x.mul(cosines);
    const std::vector<at::Tensor> from = x.chunk(2, -1);
    const std::vector<at::Tensor> to = result.chunk(2, -1);
    const std::vector<at::Tensor> factors = sines.chunk(2, -1);
    const size_t negated = transposed ? 1 : 0;
    to[negated].addcmul_(from[1 - negated], factors[0], -1);
    to[1 - negated].addcmul_(from[negated], factors[1]);
    return result;
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& gradients) {
    if (is_symbolic_zero(gradients[0])) return {gradients[0], {}, {}, {}};
    const std::vector<at::Tensor> tables = context->get_saved_variables();
    return {apply(gradients[0], tables[0], tables[1], !context->saved_data["transposed"].toBool()), {}, {}, {}};
  }
};

at::Tensor fused_or_written(const RowFusion& fusion, at::TensorList inputs, const TensorFunction& written) {
  const at::Tensor result = try_row_fusion(fusion, inputs, written);
  return result.defined() ? result : written(inputs);
}

}  // namespace

at::Tensor fused_rms_norm(at::TensorList inputs, const TensorFunction& written, double epsilon) {
  if (std::ranges::all_of(inputs, suits_a_gpus_norm)) {
    const std::optional<at::Tensor> weight = inputs.size() > 1 ? std::optional(inputs[1]) : std::nullopt;
    return at::rms_norm(inputs[0], inputs[0].size(-1), weight, epsilon);
  }
  return fused_or_written({&simd::Loops::rms_norm, {RowInput::Rows, RowInput::Weight}, static_cast<float>(epsilon)},
                          inputs, written);
}

at::Tensor fused_rotation(at::TensorList inputs, const TensorFunction& written) {
  constexpr RowFusion kFusion{&simd::Loops::rotation, {RowInput::LinearRows, RowInput::Table, RowInput::Table}};
  if (at::Tensor result = try_row_fusion(kFusion, inputs, written); result.defined()) return result;
  if (!suits_rotation_by_halves(inputs[0], inputs[1], inputs[2])) return written(inputs);
  return RotationByHalves::apply(inputs[0], inputs[1], inputs[2], /*transposed=*/false);
}

at::Tensor fused_silu_gate(at::TensorList inputs, const TensorFunction& written) {
  return fused_or_written({&simd::Loops::silu_gate, {RowInput::Rows, RowInput::Rows}}, inputs, written);
}

at::Tensor fused_gelu_gate(at::TensorList inputs, const TensorFunction& written) {
  return fused_or_written({&simd::Loops::gelu_gate, {RowInput::Rows, RowInput::Rows}}, inputs, written);
}

}  // namespace lockstep::detail
