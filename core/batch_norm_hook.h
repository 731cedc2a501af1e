#pragma once

#include <functional>

#include <ATen/core/Tensor.h>

namespace lockstep::detail {

/// A batch-norm layer's tensors. Any may be undefined, the running statistics together.
struct BatchNormState {
  at::Tensor weight, bias;
  at::Tensor running_mean, running_variance, batches;
};

/// Normalises by the batch's statistics, and updates the running ones.
using BatchNormFunction =
    std::function<at::Tensor(const at::Tensor& input, const BatchNormState& state, double momentum, double eps)>;

/// A base of the modules that know nothing of ranks, and let DataParallel synchronise their batch norms.
class BatchNormHook {
 public:
  virtual ~BatchNormHook() = default;
  [[nodiscard]] virtual bool wants_synchronized_batch_norm() const = 0;
  virtual void set_batch_norm(BatchNormFunction function) = 0;
};

}  // namespace lockstep::detail
