#pragma once

#include <lockstep/kernels/as_written.h>

// Chains of operators that take one pass over float32 host memory each way, and keep no intermediate for backward.
// Each is given the chain as it was `written`, and runs that for whatever it does not suit, mistakes included, and
// for a gradient that is differentiated in turn. A result has the layout of the first input.

namespace lockstep::detail {

/// `x * rsqrt(mean(x^2) + epsilon) * weight` along the last axis, of {x, weight} or {x}. On a GPU it is `at::rms_norm`.
at::Tensor fused_rms_norm(at::TensorList inputs, const TensorFunction& written, double epsilon);

/// `x * cos + cat(-second half of x, first half) * sin` along the last axis, whose size is even, of {x, cos, sin}.
/// It keeps only the tables. On a GPU, or in another precision, it still takes fewer passes.
at::Tensor fused_rotation(at::TensorList inputs, const TensorFunction& written);

/// `silu(gate) * x` of {gate, x}, and the same with GELU's tanh approximation.
at::Tensor fused_silu_gate(at::TensorList inputs, const TensorFunction& written);
at::Tensor fused_gelu_gate(at::TensorList inputs, const TensorFunction& written);

}  // namespace lockstep::detail
