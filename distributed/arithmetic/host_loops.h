#pragma once

// The vectorised loops of a step on the CPU.

#include <array>
#include <span>

#include <lockstep/distributed/arithmetic/fused_step.h>
#include <lockstep/distributed/backends/buffer.h>

namespace lockstep::detail {

/// The sum of several arrays, in their order, each times its factor.
struct WeightedSum {
  std::span<const std::byte* const> terms;
  std::span<const double> factors;
};

/// A run of one parameter's elements, for a pass that sums its gradients, updates it and copies the result to other
/// ranks.
struct UpdateRun {
  Buffer parameter;

  /// The gradient is this times `gradient_scale`.
  WeightedSum gradients;
  double gradient_scale = 1;

  /// Other ranks' copies of the parameter, which receive the new values.
  std::span<std::byte* const> replicas;

  /// The optimizer's state for these elements, of `moment_type(parameter.type)`.
  std::array<std::byte*, 2> moments{};

  /// For a 16-bit parameter, its float32 values. See `ShardState::master`.
  std::byte* master = nullptr;
};

/// Updates are computed, and their state is kept, in at least float32.
constexpr c10::ScalarType moment_type(c10::ScalarType type) {
  return type == c10::ScalarType::Double ? type : c10::ScalarType::Float;
}

void apply_update(const UpdateRun& run, const FusedStep& step);

/// `result` may be one of the terms.
void sum_into(const Buffer& result, const WeightedSum& sum);

double sum_squares(const Buffer& values);

}  // namespace lockstep::detail
