#pragma once

#include <cmath>

#include <lockstep/kernels/simd/vectors.h>

HWY_BEFORE_NAMESPACE();
namespace lockstep::detail::simd::HWY_NAMESPACE {

/// An activation and its derivative. The compiler drops the one that is not used.
struct Curve {
  Vector value, slope;
};

/// x times the logistic function of `inner`, which is a function of x.
HWY_INLINE Curve times_logistic(Vector x, const Curve& inner) {
  // Exactly 0 once it is negligible, since denormal numbers slow down whatever follows.
  const Vector share =
      hn::IfThenZeroElse(inner.value < splat(-30), splat(1) / (splat(1) + exponential(hn::Neg(inner.value))));
  return {x * share, hn::MulAdd(x * share * (splat(1) - share), inner.slope, share)};
}

HWY_INLINE Curve silu_curve(Vector x) {
  return times_logistic(x, {x, splat(1)});
}

/// (1 + tanh u) / 2 is the logistic function of 2u, and here 2u = kLinear x + kCubic x^3.
HWY_INLINE Curve gelu_curve(Vector x) {
  constexpr float kLinear = 1.5957691216F;
  constexpr float kCubic = kLinear * 0.044715F;
  return times_logistic(
      x, {x * hn::MulAdd(x * x, splat(kCubic), splat(kLinear)), hn::MulAdd(x * x, splat(3 * kCubic), splat(kLinear))});
}

inline void gelu(const float* inputs, float* outputs, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes)
    store(outputs + i, gelu_curve(load(inputs + i, count - i)).value, count - i);
}

inline void gelu_backward(const float* inputs, const float* output_gradients, float* input_gradients, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vector slope = gelu_curve(load(inputs + i, count - i)).slope;
    store(input_gradients + i, slope * load(output_gradients + i, count - i), count - i);
  }
}

inline float largest(const float* values, int64_t count) {
  Vector most = splat(-INFINITY);
  for (int64_t i = 0; i < count; i += kLanes) {
    // On x86, this gives its second operand if either is NaN.
    most = hn::Max(fill_after(count - i, load(values + i, count - i), -INFINITY), most);
  }
  return hn::GetLane(hn::MaxOfLanes(Floats(), most));
}

inline float exponentials(const float* values, float shift, float factor, float* results, int64_t count) {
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

}  // namespace lockstep::detail::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
