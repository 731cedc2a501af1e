#include <lockstep/kernels/avx2/activations.h>

#include <cmath>

#include <lockstep/kernels/avx2/vectors.h>

namespace lockstep::detail::avx2 {
namespace {

// (1 + tanh u) / 2 is the logistic function of 2u, and here 2u = kLinear x + kCubic x^3.
constexpr float kLinear = 1.5957691216F;
constexpr float kCubic = kLinear * 0.044715F;

LOCKSTEP_AVX2_INLINE Vector gelu_gate(Vector x) {
  const Vector exponent = x * multiply_add(x * x, splat(-kCubic), splat(-kLinear));
  // Exactly 0 once it is negligible, since denormal numbers slow down whatever follows.
  const Vector is_shut = _mm256_cmp_ps(exponent, splat(30), _CMP_GT_OQ);
  return _mm256_andnot_ps(is_shut, splat(1) / (splat(1) + exponential(exponent)));
}

}  // namespace

LOCKSTEP_AVX2 void gelu(const float* inputs, float* outputs, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vector x = load(inputs + i, count - i);
    store(outputs + i, x * gelu_gate(x), count - i);
  }
}

LOCKSTEP_AVX2 void gelu_backward(const float* inputs, const float* output_gradients, float* input_gradients,
                                 int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vector x = load(inputs + i, count - i);
    const Vector gate = gelu_gate(x);
    const Vector inner_slope = multiply_add(x * x, splat(3 * kCubic), splat(kLinear));
    const Vector slope = multiply_add(x * gate * (splat(1) - gate), inner_slope, gate);
    store(input_gradients + i, slope * load(output_gradients + i, count - i), count - i);
  }
}

LOCKSTEP_AVX2 float largest(const float* values, int64_t count) {
  Vector most = splat(-INFINITY);
  for (int64_t i = 0; i < count; i += kLanes) {
    most = _mm256_max_ps(fill_after(count - i, load(values + i, count - i), -INFINITY), most);
  }
  return largest_lane(most);
}

LOCKSTEP_AVX2 float exponentials(const float* values, float shift, float factor, float* results, int64_t count) {
  constexpr int64_t kRun = 128 * kLanes;  // Summing in runs keeps the rounding of a long row small.
  double total = 0;
  for (int64_t first = 0; first < count; first += kRun) {
    Vector sums = splat(0);
    for (int64_t i = first; i < std::min(first + kRun, count); i += kLanes) {
      const Vector terms = fill_after(count - i, exponential(load(values + i, count - i) - splat(shift)), 0);
      sums += terms;
      if (results != nullptr) store(results + i, terms * splat(factor), count - i);
    }
    total += sum_of_lanes(sums);
  }
  return static_cast<float>(total);
}

}  // namespace lockstep::detail::avx2
