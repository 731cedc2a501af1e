#pragma once

// The loops of this folder are written once, in Highway's vectors, and compiled by a source for each width. Their
// functions lie between HWY_BEFORE_NAMESPACE and HWY_AFTER_NAMESPACE, which give them that width's instructions. A flag
// for the whole source would also reach the standard library's inline functions, which the linker shares.

#include <algorithm>
#include <cstdint>

// Only Highway's headers are used, and its assertions would need its library.
#define HWY_IS_DEBUG_BUILD 0
#define HWY_COMPILE_ONLY_STATIC
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace lockstep::detail::simd::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::ScalableTag<float>;
using Vector = hn::Vec<Floats>;
inline constexpr int64_t kLanes = hn::MaxLanes(Floats());

HWY_INLINE Vector splat(float value) {
  return hn::Set(Floats(), value);
}

/// Of `count` elements, as many as fit. The other lanes are 0, and their memory need not exist.
template <class Tag = Floats>
HWY_INLINE hn::Vec<Tag> load(const hn::TFromD<Tag>* source, int64_t count = kLanes) {
  const Tag tag;
  if (HWY_LIKELY(count >= static_cast<int64_t>(hn::Lanes(tag)))) return hn::LoadU(tag, source);
  return hn::MaskedLoad(hn::FirstN(tag, count), tag, source);
}

template <class Values>
HWY_INLINE void store(hn::TFromV<Values>* destination, Values values, int64_t count = kLanes) {
  const hn::DFromV<Values> tag;
  if (HWY_LIKELY(count >= static_cast<int64_t>(hn::Lanes(tag)))) return hn::StoreU(values, tag, destination);
  hn::BlendedStore(values, hn::FirstN(tag, count), tag, destination);
}

/// `values` in the first `count` lanes, and `filler` in the others.
HWY_INLINE Vector fill_after(int64_t count, Vector values, float filler) {
  return count >= kLanes ? values : hn::IfThenElse(hn::FirstN(Floats(), count), values, splat(filler));
}

HWY_INLINE float sum_of_lanes(Vector values) {
  return hn::GetLane(hn::SumOfLanes(Floats(), values));
}

/// For x up to 88, to within a few units in the last place. Below -87, where it would be denormal, it is 0.
HWY_INLINE Vector exponential(Vector x) {
  // x = power * ln 2 + rest. Adding this rounds the power, and leaves it in the low bits with an exponent's bias.
  const Vector rounder = splat(0x1.8p23F + 127);
  const Vector biased = hn::MulAdd(x, splat(1.44269504F), rounder);
  const Vector power = biased - rounder;
  // ln 2 is in two parts so that the first product is exact.
  const Vector rest = hn::MulAdd(power, splat(2.12194440e-4F), hn::MulAdd(power, splat(-0.693359375F), x));
  Vector series = splat(1.0F / 720);
#pragma GCC unroll 6
  for (const float coefficient : {1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F}) {
    series = hn::MulAdd(series, rest, splat(coefficient));
  }
  const auto exponent_bits = hn::ShiftLeft<23>(hn::BitCast(hn::RebindToUnsigned<Floats>(), biased));
  return hn::IfThenZeroElse(x < splat(-87), series * hn::BitCast(Floats(), exponent_bits));
}

}  // namespace lockstep::detail::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
