#pragma once

#include <functional>
#include <memory>
#include <vector>

#include <ATen/core/Tensor.h>

namespace torch::autograd {
struct Node;
}

namespace lockstep::detail {

/// What a backward pass from a loss can reach, found before it runs.
class LossGraph {
 public:
  /// `loss` may be undefined, and must outlive this.
  explicit LossGraph(const at::Tensor& loss);

  /// The tensors that require a gradient and are no result of an operation, as parameters are.
  [[nodiscard]] const std::vector<at::Tensor>& leaves() const { return leaves_; }

  /// A custom autograd function or a hook can start a backward pass of its own, which reaches other leaves. This calls
  /// `action` once all of those have run, or at once if there are none. Destroying the result cancels the call.
  [[nodiscard]] std::shared_ptr<void> after_user_code(std::function<void()> action) const;

 private:
  std::vector<torch::autograd::Node*> nodes_;
  std::vector<at::Tensor> leaves_;
};

}  // namespace lockstep::detail
