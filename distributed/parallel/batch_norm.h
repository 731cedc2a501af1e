#pragma once

#include <optional>

#include <lockstep/core/batch_norm_hook.h>
#include <lockstep/distributed/world.h>

namespace lockstep::detail {

/// Throws unless `input` suits a batch norm of so many dimensions and channels.
void check_batch_norm_input(const at::Tensor& input, size_t dimensions, int64_t channels);

/// Without `momentum`, the running statistics are plain averages.
at::Tensor sync_batch_norm(const World& world, const at::Tensor& input, const BatchNormState& state, bool training,
                           std::optional<double> momentum, double eps);

}  // namespace lockstep::detail
