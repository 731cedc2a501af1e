#include <lockstep/distributed/parallel/figure.h>

#include <cmath>

#include <ATen/ops/scalar_tensor.h>

#include <lockstep/core/widen.h>

// A known operand is passed as a scalar or filled in on the device, since copying it there would make the host wait.

namespace lockstep::detail {

Figure Figure::pending(const at::Tensor& tensor) {
  Figure figure;
  figure.tensor_ = tensor.detach().reshape({}).to(at::kDouble);
  return figure;
}

at::Tensor Figure::tensor(at::Device device, at::ScalarType type) const {
  // Through float64, since filling a narrower type refuses a number that overflows it.
  return (is_known() ? at::scalar_tensor(number_, at::device(device).dtype(at::kDouble)) : tensor_).to(device, type);
}

at::Tensor Figure::times(const at::Tensor& values) const {
  const at::Tensor wide = at_least_float32(values);
  return is_known() ? wide.mul(number_) : wide.mul(tensor_.to(wide.scalar_type()));
}

void Figure::scale(const at::Tensor& values) const {
  if (is(1)) return;
  if (is_known()) {
    values.mul_(number_);
  } else if (values.element_size() < 4) {
    values.copy_(times(values));  // The factor itself may be out of a 16-bit type's range.
  } else {
    values.mul_(tensor_.to(values.scalar_type()));
  }
}

Figure Figure::is_above(double bound) const {
  return is_known() ? Figure(number_ > bound ? 1 : 0) : pending(tensor_.gt(bound));
}

Figure Figure::is_finite() const {
  return is_known() ? Figure(std::isfinite(number_) ? 1 : 0) : pending(tensor_.abs().lt(INFINITY));
}

Figure Figure::square_root() const {
  return is_known() ? Figure(std::sqrt(number_)) : pending(tensor_.sqrt());
}

Figure Figure::at_most(double bound) const {
  return is_known() ? Figure(number_ > bound ? bound : number_) : pending(tensor_.clamp_max(bound));
}

Figure Figure::where(const Figure& condition, double otherwise) const {
  if (condition.is_known()) return condition.is(0) ? Figure(otherwise) : *this;
  return pending(tensor(condition.tensor_.device()).masked_fill(condition.tensor_.eq(0), otherwise));
}

Figure Figure::operator+(const Figure& other) const {
  if (is_known()) return other.is_known() ? Figure(number_ + other.number_) : other + *this;
  if (other.is(0)) return *this;
  return pending(other.is_known() ? tensor_.add(other.number_) : tensor_.add(other.tensor_));
}

Figure Figure::operator*(const Figure& other) const {
  if (is_known()) return other.is_known() ? Figure(number_ * other.number_) : other * *this;
  if (other.is(1)) return *this;
  return pending(other.is_known() ? tensor_.mul(other.number_) : tensor_.mul(other.tensor_));
}

Figure Figure::operator/(const Figure& other) const {
  if (is_known())
    return other.is_known() ? Figure(number_ / other.number_) : pending(other.tensor_.reciprocal()) * *this;
  if (other.is(1)) return *this;
  return pending(other.is_known() ? tensor_.div(other.number_) : tensor_.div(other.tensor_));
}

}  // namespace lockstep::detail
