#include <lockstep/torch_internals/onednn_linear.h>

#include <ATen/core/dispatch/Dispatcher.h>

namespace lockstep::detail {
namespace {

const std::optional<c10::OperatorHandle>& linear_pointwise() {
  static const auto handle = c10::Dispatcher::singleton().findSchema({"mkldnn::_linear_pointwise", ""});
  return handle;
}

}  // namespace

bool has_onednn_linear() {
  return linear_pointwise().has_value();
}

at::Tensor onednn_linear(const at::Tensor& left, const at::Tensor& right, const std::optional<at::Tensor>& bias) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  torch::jit::Stack arguments{left, right.t(), bias, "none", c10::List<std::optional<at::Scalar>>(), ""};
  linear_pointwise()->callBoxed(arguments);
  return std::move(arguments.front()).toTensor();
}

}  // namespace lockstep::detail
