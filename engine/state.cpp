#include <lockstep/engine/state.h>

#include <ATen/ops/scalar_tensor.h>

#include <lockstep/core/error.h>
#include <lockstep/core/tensor_text.h>

namespace lockstep {

MetricValue::MetricValue(const at::Tensor& tensor) {
  if (tensor.dim() == 0) {
    number_ = tensor.item<double>();
  } else {
    tensor_ = tensor.detach();
  }
}

MetricValue::operator double() const {
  if (!is_number())
    detail::fail("this metric is ", detail::describe(tensor_), ", not one number. Read it with tensor()");
  return number_;
}

at::Tensor MetricValue::tensor() const {
  return is_number() ? at::scalar_tensor(number_, at::kDouble) : tensor_;
}

}  // namespace lockstep
