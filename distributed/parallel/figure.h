#pragma once

#include <utility>
#include <vector>

#include <ATen/core/Tensor.h>

namespace lockstep::detail {

/// A number that a step depends on, such as its weight or its gradient's norm. It is either known, or pending on a
/// device. Arithmetic on a pending one stays there, so that the host need not wait.
class Figure {
 public:
  Figure(double number = 0) : number_(number) {}  // NOLINT(google-explicit-constructor)

  /// From a tensor of one element, which must not change afterwards.
  static Figure pending(const at::Tensor& tensor);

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
  [[nodiscard]] Figure is_above(double bound) const;
  [[nodiscard]] Figure is_finite() const;

  [[nodiscard]] Figure square_root() const;

  /// NaN stays NaN.
  [[nodiscard]] Figure at_most(double bound) const;

  /// This, unless `condition` is 0.
  [[nodiscard]] Figure where(const Figure& condition, double otherwise) const;

  Figure operator+(const Figure& other) const;
  Figure operator*(const Figure& other) const;
  Figure operator/(const Figure& other) const;

 private:
  static Figure of(at::Tensor tensor);
  [[nodiscard]] at::Tensor wide() const { return tensor_.to(at::kDouble); }

  double number_ = 0;
  at::Tensor tensor_;  ///< Of no dimensions: float64, or bool for a condition, since converting costs a kernel.
};

}  // namespace lockstep::detail
