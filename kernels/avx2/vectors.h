#pragma once

#include <immintrin.h>

#include <algorithm>
#include <cstdint>

#include <lockstep/kernels/avx2/target.h>

namespace lockstep::detail::avx2 {

using Vector = __m256;
inline constexpr int64_t kLanes = 8;

LOCKSTEP_AVX2_INLINE Vector splat(float value) {
  return _mm256_set1_ps(value);
}

/// a * b + c
LOCKSTEP_AVX2_INLINE Vector multiply_add(Vector a, Vector b, Vector c) {
  return _mm256_fmadd_ps(a, b, c);
}

LOCKSTEP_AVX2_INLINE __m256i first_lanes(int64_t count) {
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(static_cast<int>(count)), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}

/// Of `count` elements, as many as fit. The other lanes are 0, and their memory need not exist.
LOCKSTEP_AVX2_INLINE Vector load(const float* source, int64_t count = kLanes) {
  return __builtin_expect(count >= kLanes, 1) ? _mm256_loadu_ps(source)
                                              : _mm256_maskload_ps(source, first_lanes(count));
}

LOCKSTEP_AVX2_INLINE void store(float* destination, Vector values, int64_t count = kLanes) {
  if (__builtin_expect(count >= kLanes, 1)) return _mm256_storeu_ps(destination, values);
  _mm256_maskstore_ps(destination, first_lanes(count), values);
}

/// `values` in the first `count` lanes, and `filler` in the others.
LOCKSTEP_AVX2_INLINE Vector fill_after(int64_t count, Vector values, float filler) {
  return count >= kLanes ? values : _mm256_blendv_ps(splat(filler), values, _mm256_castsi256_ps(first_lanes(count)));
}

LOCKSTEP_AVX2_INLINE float sum_of_lanes(Vector values) {
  const __m128 four = _mm256_castps256_ps128(values) + _mm256_extractf128_ps(values, 1);
  const __m128 two = four + _mm_movehl_ps(four, four);
  return two[0] + two[1];
}

LOCKSTEP_AVX2_INLINE float largest_lane(Vector values) {
  const __m128 four = _mm_max_ps(_mm256_castps256_ps128(values), _mm256_extractf128_ps(values, 1));
  const __m128 two = _mm_max_ps(four, _mm_movehl_ps(four, four));
  return std::max(two[0], two[1]);
}

/// For x up to 88, to within a few units in the last place. Below -87, where it would be denormal, it is 0.
LOCKSTEP_AVX2_INLINE Vector exponential(Vector x) {
  // x = power * ln 2 + rest, with ln 2 in two parts so that the first product is exact.
  const Vector power = _mm256_round_ps(x * splat(1.44269504F), _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
  const Vector rest = multiply_add(power, splat(2.12194440e-4F), multiply_add(power, splat(-0.693359375F), x));
  Vector series = splat(1.0F / 720);
#pragma GCC unroll 6
  for (const float coefficient : {1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F}) {
    series = multiply_add(series, rest, splat(coefficient));
  }
  const Vector two_to_power = _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtps_epi32(power + splat(127)), 23));
  return _mm256_andnot_ps(_mm256_cmp_ps(x, splat(-87), _CMP_LT_OQ), series * two_to_power);
}

}  // namespace lockstep::detail::avx2
