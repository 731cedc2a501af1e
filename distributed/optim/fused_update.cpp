#include <lockstep/distributed/optim/fused_update.h>

#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/_fused_sgd.h>

namespace lockstep::detail {

void FusedUpdate::apply(const UpdateStep& step, const std::optional<at::Tensor>& divisor,
                        const std::optional<at::Tensor>& skips) const {
  // The kernels need one type throughout, so 16-bit parameters are updated in a float32 copy.
  std::vector<at::Tensor> wide;
  wide.reserve(parameters.size());
  for (const at::Tensor& parameter : parameters) wide.push_back(parameter.to(gradients.front().scalar_type()));

  if (const auto* sgd = std::get_if<SgdStep>(&step)) {
    at::_fused_sgd_(wide, gradients, moments[0], sgd->weight_decay, sgd->momentum, sgd->lr, sgd->dampening,
                    sgd->nesterov, /*maximize=*/false, sgd->starts_momentum && !moments[0].empty(), divisor, skips);
  }
  if (const auto* adamw = std::get_if<AdamWStep>(&step)) {
    at::_fused_adamw_(wide, gradients, moments[0], moments[1], {}, step_counts, adamw->lr, adamw->beta1, adamw->beta2,
                      adamw->weight_decay, adamw->eps, /*amsgrad=*/false, /*maximize=*/false, divisor, skips);
  }
  if (!wide.front().is_same(parameters.front())) at::_foreach_copy_(parameters, wide);
}

}  // namespace lockstep::detail
