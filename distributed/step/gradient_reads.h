#pragma once

#include <ATen/core/Tensor.h>

namespace lockstep::detail {

/// A base for the hook that runs after a parameter's gradient has been accumulated.
class GradientSupplier {
 public:
  virtual ~GradientSupplier() = default;

  /// Called when `.grad()` is read and is undefined. It may still be set.
  virtual void on_missing_gradient() = 0;
};

/// The hook of a parameter that a DataParallel holds. Null for any other tensor.
GradientSupplier* supplier_of(const at::Tensor& leaf);

/// Makes `parameter` ask its hook, whenever that is a GradientSupplier. LibTorch has no hook for a read, and its
/// optimizers pass over a parameter without a gradient in silence.
void watch_gradient_reads(const at::Tensor& parameter);

/// For a leaf that a backward pass has left out: reading its `.grad()` then throws while that is undefined.
void refuse_missing_gradient(const at::Tensor& leaf);

}  // namespace lockstep::detail
