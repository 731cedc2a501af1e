#include <lockstep/distributed/step/device_scalar.h>

#include <cmath>
#include <limits>

#include <ATen/ops/_foreach_mul.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/where.h>

#include <lockstep/core/widen.h>

// A known operand is passed as a scalar or filled in on the device, since copying it there would make the host wait.

namespace lockstep::detail {

DeviceScalar DeviceScalar::pending(const at::Tensor& tensor) {
  return of(tensor.detach().reshape({}).to(at::kDouble));
}

DeviceScalar DeviceScalar::of(at::Tensor tensor) {
  DeviceScalar scalar;
  scalar.tensor_ = std::move(tensor);
  return scalar;
}

at::Tensor DeviceScalar::tensor(at::Device device, at::ScalarType type) const {
  if (!is_known()) return tensor_.to(device, type);
  // Filling a narrower type than float64 refuses a number that overflows it.
  const bool fits = std::abs(number_) <= std::numeric_limits<at::Half>::max();
  return at::scalar_tensor(number_, at::device(device).dtype(fits ? type : at::kDouble)).to(type);
}

at::Tensor DeviceScalar::times(const at::Tensor& values) const {
  const at::Tensor wide = at_least_float32(values);
  return is_known() ? wide.mul(number_) : wide.mul(tensor_.to(wide.scalar_type()));
}

std::vector<at::Tensor> DeviceScalar::times(const std::vector<at::Tensor>& list) const {
  std::vector<at::Tensor> wide;
  wide.reserve(list.size());
  for (const at::Tensor& values : list) wide.push_back(at_least_float32(values));
  return is_known() ? at::_foreach_mul(wide, number_) : at::_foreach_mul(wide, tensor_.to(wide.front().scalar_type()));
}

void DeviceScalar::scale(const at::Tensor& values) const {
  if (is(1)) return;
  if (is_known()) {
    values.mul_(number_);
  } else if (values.element_size() < 4) {
    values.copy_(times(values));  // The factor itself may be out of a 16-bit type's range.
  } else {
    values.mul_(tensor_.to(values.scalar_type()));
  }
}

DeviceScalar DeviceScalar::is_above(double bound) const {
  return is_known() ? DeviceScalar(number_ > bound ? 1 : 0) : of(wide().gt(bound));
}

DeviceScalar DeviceScalar::is_finite() const {
  return is_known() ? DeviceScalar(std::isfinite(number_) ? 1 : 0) : of(wide().abs().lt(INFINITY));
}

DeviceScalar DeviceScalar::square_root() const {
  return is_known() ? DeviceScalar(std::sqrt(number_)) : of(wide().sqrt());
}

DeviceScalar DeviceScalar::at_most(double bound) const {
  return is_known() ? DeviceScalar(number_ > bound ? bound : number_) : of(wide().clamp_max(bound));
}

DeviceScalar DeviceScalar::where(const DeviceScalar& condition, double otherwise) const {
  if (condition.is_known()) return condition.is(0) ? DeviceScalar(otherwise) : *this;
  const at::Device device = condition.tensor_.device();
  return of(at::where(condition.tensor(device, at::kBool), tensor(device), otherwise));
}

DeviceScalar DeviceScalar::operator+(const DeviceScalar& other) const {
  if (is_known()) return other.is_known() ? DeviceScalar(number_ + other.number_) : other + *this;
  if (other.is(0)) return *this;
  return of(other.is_known() ? wide().add(other.number_) : wide().add(other.tensor_));
}

DeviceScalar DeviceScalar::operator*(const DeviceScalar& other) const {
  if (is_known()) return other.is_known() ? DeviceScalar(number_ * other.number_) : other * *this;
  if (other.is(1)) return *this;
  return of(other.is_known() ? wide().mul(other.number_) : tensor_.mul(other.tensor_));
}

DeviceScalar DeviceScalar::operator/(const DeviceScalar& other) const {
  if (is_known())
    return other.is_known() ? DeviceScalar(number_ / other.number_) : of(other.wide().reciprocal()) * *this;
  if (other.is(1)) return *this;
  return of(other.is_known() ? wide().div(other.number_) : wide().div(other.tensor_));
}

}  // namespace lockstep::detail
