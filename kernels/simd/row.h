#pragma once

#include <cstdint>

namespace lockstep::detail::simd {

/// One row of each of a function's inputs.
struct Row {
  int64_t width;
  float constant;              ///< Such as a norm's epsilon.
  const float* const* inputs;  ///< One that was left out is null.
};

/// A function whose result has a row for each row of its inputs.
struct RowLoops {
  void (*forward)(const Row& row, float* result);

  /// Fills the inputs' `gradients` that are not null, as one at least must be. To that of a weight, which all rows
  /// share, it adds.
  void (*backward)(const Row& row, const float* result_gradient, float* const* gradients);
};

}  // namespace lockstep::detail::simd
