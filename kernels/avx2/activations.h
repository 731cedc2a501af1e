#pragma once

#include <cstdint>

#include <lockstep/kernels/avx2/target.h>

namespace lockstep::detail::avx2 {

/// GELU with the tanh approximation.
LOCKSTEP_AVX2 void gelu(const float* inputs, float* outputs, int64_t count);
LOCKSTEP_AVX2 void gelu_backward(const float* inputs, const float* output_gradients, float* input_gradients,
                                 int64_t count);

/// The largest value that is not NaN, or minus infinity.
LOCKSTEP_AVX2 float largest(const float* values, int64_t count);

/// Returns the sum of exp(value - shift), where no value is above `shift`. Unless `results` is null, it receives those
/// terms times `factor`. It may be `values`.
LOCKSTEP_AVX2 float exponentials(const float* values, float shift, float factor, float* results, int64_t count);

}  // namespace lockstep::detail::avx2
