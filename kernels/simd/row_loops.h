#pragma once

#include <cmath>

#include <lockstep/kernels/simd/activations_loops.h>
#include <lockstep/kernels/simd/row.h>

HWY_BEFORE_NAMESPACE();
namespace lockstep::detail::simd::HWY_NAMESPACE {

HWY_INLINE Vector load_weights(const float* weights, int64_t first, int64_t width) {
  return weights == nullptr ? splat(1) : load(weights + first, width - first);
}

HWY_INLINE float inverse_rms(Vector squares, const Row& row) {
  return 1 / std::sqrt(sum_of_lanes(squares) / static_cast<float>(row.width) + row.constant);
}

inline void rms_norm(const Row& row, float* result) {
  const int64_t width = row.width;
  const float* const values = row.inputs[0];
  const float* const weights = row.inputs[1];
  Vector squares = splat(0);
  for (int64_t i = 0; i < width; i += kLanes) {
    const Vector x = load(values + i, width - i);
    squares = hn::MulAdd(x, x, squares);
  }
  const Vector scale = splat(inverse_rms(squares, row));
  for (int64_t i = 0; i < width; i += kLanes)
    store(result + i, load(values + i, width - i) * scale * load_weights(weights, i, width), width - i);
}

inline void rms_norm_backward(const Row& row, const float* result_gradient, float* const* gradients) {
  const int64_t width = row.width;
  const float* const values = row.inputs[0];
  const float* const weights = row.inputs[1];
  float* const of_values = gradients[0];
  float* const of_weights = gradients[1];
  Vector squares = splat(0);
  Vector products = splat(0);
  for (int64_t i = 0; i < width; i += kLanes) {
    const Vector x = load(values + i, width - i);
    squares = hn::MulAdd(x, x, squares);
    products = hn::MulAdd(x, load(result_gradient + i, width - i) * load_weights(weights, i, width), products);
  }
  const Vector scale = splat(inverse_rms(squares, row));
  // The part of the gradient that only changes the row's length has no effect.
  const Vector lengthwise = splat(sum_of_lanes(products) / static_cast<float>(width)) * scale;
  for (int64_t i = 0; i < width; i += kLanes) {
    const int64_t count = width - i;
    const Vector normed = load(values + i, count) * scale;
    const Vector gradient = load(result_gradient + i, count);
    if (of_values != nullptr)
      store(of_values + i, hn::NegMulAdd(normed, lengthwise, gradient * load_weights(weights, i, width)) * scale,
            count);
    if (of_weights != nullptr) store(of_weights + i, hn::MulAdd(gradient, normed, load(of_weights + i, count)), count);
  }
}

/// Each element of the first half of `values` and its partner in the second meet a matrix of two by two.
template <bool Transposed>
HWY_INLINE void turn_pairs(const Row& row, const float* values, float* result) {
  const int64_t half = row.width / 2;
  const float* const cosines = row.inputs[1];
  const float* const sines = row.inputs[2];
  for (int64_t i = 0; i < half; i += kLanes) {
    const int64_t count = half - i;
    const Vector first = load(values + i, count);
    const Vector second = load(values + half + i, count);
    const Vector above = hn::Neg(load(sines + i, count));
    const Vector below = load(sines + half + i, count);
    store(result + i, hn::MulAdd(first, load(cosines + i, count), second * (Transposed ? below : above)), count);
    store(result + half + i, hn::MulAdd(second, load(cosines + half + i, count), first * (Transposed ? above : below)),
          count);
  }
}

inline void rotation(const Row& row, float* result) {
  turn_pairs<false>(row, row.inputs[0], result);
}

inline void rotation_backward(const Row& row, const float* result_gradient, float* const* gradients) {
  turn_pairs<true>(row, result_gradient, gradients[0]);
}

template <Curve (*Activation)(Vector)>
void gate(const Row& row, float* result) {
  const int64_t width = row.width;
  const float* const gates = row.inputs[0];
  const float* const values = row.inputs[1];
  for (int64_t i = 0; i < width; i += kLanes)
    store(result + i, Activation(load(gates + i, width - i)).value * load(values + i, width - i), width - i);
}

template <Curve (*Activation)(Vector)>
void gate_backward(const Row& row, const float* result_gradient, float* const* gradients) {
  const int64_t width = row.width;
  const float* const gates = row.inputs[0];
  const float* const values = row.inputs[1];
  float* const of_gates = gradients[0];
  float* const of_values = gradients[1];
  for (int64_t i = 0; i < width; i += kLanes) {
    const int64_t count = width - i;
    const Curve curve = Activation(load(gates + i, count));
    const Vector gradient = load(result_gradient + i, count);
    if (of_gates != nullptr) store(of_gates + i, gradient * load(values + i, count) * curve.slope, count);
    if (of_values != nullptr) store(of_values + i, gradient * curve.value, count);
  }
}

}  // namespace lockstep::detail::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
