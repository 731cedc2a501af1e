#pragma once

#include <array>
#include <vector>

#include <ATen/core/Tensor.h>

#include <lockstep/distributed/optim/update_step.h>

namespace lockstep::detail {

/// Runs of several parameters' elements, all of one type, for one call of ATen's fused update.
struct FusedUpdate {
  std::vector<at::Tensor> parameters;

  // These have `moment_type` of the parameters' type.
  std::vector<at::Tensor> gradients;
  std::array<std::vector<at::Tensor>, 2> moments;

  /// Each parameter's steps with this one, in float32. They stand in for the step's `number`.
  std::vector<at::Tensor> step_counts;

  /// First divides the gradients by `divisor`, in place. Changes nothing if `skips` is 1. Both are float32 numbers on
  /// the device.
  void apply(const UpdateStep& step, const std::optional<at::Tensor>& divisor,
             const std::optional<at::Tensor>& skips) const;
};

}  // namespace lockstep::detail
