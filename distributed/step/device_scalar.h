#pragma once

#include <utility>
#include <vector>

#include <ATen/core/Tensor.h>

namespace lockstep::detail {

/// A number that a step depends on, such as its weight or its gradient's norm. It is either known to the host, or
/// pending on a device. Arithmetic on a pending one stays there, so that the host need not wait.
class DeviceScalar {
 public:
  DeviceScalar(double number = 0) : number_(number) {}  // NOLINT(google-explicit-constructor)

  /// From a tensor of one element, which must not change afterwards.
  static DeviceScalar pending(const at::Tensor& tensor);

  [[nodiscard]] bool is_known() const { return !tensor_.defined(); }
  [[nodiscard]] bool is(double number) const { return is_known() && number_ == number; }

  /// This waits for a pending one.
  [[nodiscard]] double value() const { return is_known() ? number_ : tensor_.item<double>(); }

  /// With no dimensions.
  [[nodiscard]] at::Tensor tensor(at::Device device, at::ScalarType type = at::kDouble) const;

  /// A new tensor of the products, in at least float32.
  [[nodiscard]] at::Tensor times(const at::Tensor& values) const;

  /// The same for each of a list of one type, in one kernel where that is possible.
  [[nodiscard]] std::vector<at::Tensor> times(const std::vector<at::Tensor>& list) const;

  /// Multiplies `values` in place.
  void scale(const at::Tensor& values) const;

  // These give 1 or 0.
  [[nodiscard]] DeviceScalar is_above(double bound) const;
  [[nodiscard]] DeviceScalar is_finite() const;

  [[nodiscard]] DeviceScalar square_root() const;

  /// NaN stays NaN.
  [[nodiscard]] DeviceScalar at_most(double bound) const;

  /// This, unless `condition` is 0.
  [[nodiscard]] DeviceScalar where(const DeviceScalar& condition, double otherwise) const;

  DeviceScalar operator+(const DeviceScalar& other) const;
  DeviceScalar operator*(const DeviceScalar& other) const;
  DeviceScalar operator/(const DeviceScalar& other) const;

 private:
  static DeviceScalar of(at::Tensor tensor);
  [[nodiscard]] at::Tensor wide() const { return tensor_.to(at::kDouble); }

  double number_ = 0;
  at::Tensor tensor_;  ///< Of no dimensions: float64, or bool for a condition, since converting costs a kernel.
};

}  // namespace lockstep::detail
