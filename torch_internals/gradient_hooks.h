#pragma once

#include <memory>

#include <ATen/core/Tensor.h>

namespace lockstep::detail {

/// Hears what happens to the gradient of one parameter.
class GradientListener {
 public:
  virtual ~GradientListener() = default;

  /// Autograd has added to `.grad()`.
  virtual void on_gradient() = 0;

  /// `.grad()` is being read and is undefined, and may still be set. LibTorch has no hook for that, and its optimizers
  /// pass over such a parameter in silence.
  virtual void on_missing_gradient() = 0;

  /// A Loan for the product of two matrices, if that seems to be the gradient. Otherwise undefined.
  [[nodiscard]] virtual at::Tensor lend_for(const at::Tensor& left, const at::Tensor& right) = 0;
};

/// A leaf has one listener at most. Null removes it.
void set_gradient_listener(const at::Tensor& leaf, std::unique_ptr<GradientListener> listener);

/// Null unless a DataParallel trains the tensor.
GradientListener* listener_of(const at::Tensor& leaf);

/// For a leaf that a backward pass has left out: reading its `.grad()` then throws while that is undefined.
void refuse_missing_gradient(const at::Tensor& leaf);

}  // namespace lockstep::detail
