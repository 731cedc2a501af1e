#pragma once

#include <optional>

#include <lockstep/distributed/world.h>

namespace lockstep::detail {

/// A batch-norm layer's tensors. The first two, and the last three, may be undefined.
struct BatchNormState {
  at::Tensor weight, bias;
  at::Tensor running_mean, running_variance, batches;
};

/// Throws unless `input` suits a batch norm of so many dimensions and channels.
void check_batch_norm_input(const at::Tensor& input, size_t dimensions, int64_t channels);

/// Without `momentum`, the running statistics are plain averages.
at::Tensor sync_batch_norm(const World& world, const at::Tensor& input, const BatchNormState& state, bool training,
                           std::optional<double> momentum, double eps);

}  // namespace lockstep::detail
