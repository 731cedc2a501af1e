#pragma once

#include <cstdint>

namespace lockstep::detail {

inline constexpr uint64_t kGoldenGamma = 0x9e3779b97f4a7c15;

/// SplitMix64's finaliser: a bijection in which every input bit affects every output bit.
constexpr uint64_t scramble(uint64_t bits) {
  bits = (bits ^ (bits >> 30U)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27U)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 31U);
}

/// A seed unrelated to `seed` and to those for other values of `stream`. Resumed runs rely on it never changing.
constexpr uint64_t derive_seed(uint64_t seed, uint64_t stream) {
  return scramble(scramble(seed + kGoldenGamma) ^ (stream + 1) * kGoldenGamma);
}

/// Where a keyed permutation of 0 to `count` - 1 sends `position`. Checkpoints rely on this order never changing.
uint64_t permute(uint64_t position, uint64_t count, uint64_t key);

}  // namespace lockstep::detail
