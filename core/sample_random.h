#pragma once

#include <cstdint>

#include <ATen/core/Generator.h>

#include <lockstep/core/random.h>

namespace lockstep {

/// One sample's random stream, for augmentation. It depends only on the seed, the epoch and the sample's index, and
/// under weighted sampling the batch. So it is the same on any rank, in any worker and after a resume. It also serves
/// the distributions of `<random>`.
class SampleRandom {
 public:
  using result_type = uint64_t;  // NOLINT(readability-identifier-naming): the standard's name

  explicit SampleRandom(uint64_t seed) : state_(seed) {}

  static constexpr result_type min() { return 0; }
  static constexpr result_type max() { return UINT64_MAX; }
  result_type operator()() { return detail::scramble(state_ += detail::kGoldenGamma); }

  /// From 0 up to, but not including, 1.
  double uniform() { return static_cast<double>((*this)() >> 11U) * 0x1p-53; }

  /// From 0 up to, but not including, `limit`.
  int64_t below(int64_t limit);

  /// A new generator for LibTorch's random operators, which must not use the global one in a dataset.
  at::Generator generator();

 private:
  uint64_t state_;
};

}  // namespace lockstep
