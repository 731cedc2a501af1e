#pragma once

#include <lockstep/kernels/simd/vectors.h>

HWY_BEFORE_NAMESPACE();
namespace lockstep::detail::simd::HWY_NAMESPACE {

using Doubles = hn::ScalableTag<double>;

HWY_INLINE hn::Vec<Doubles> load_as_doubles(const float* source, int64_t count) {
  return hn::PromoteTo(Doubles(), load<hn::Rebind<float, Doubles>>(source, count));
}

inline void add_centred_products(const float* factors, const float* values, const float* centres, int64_t rows,
                                 int64_t channels, double* sums) {
  constexpr int64_t kRun = 8;  // The sums stay in registers for so many rows, while the next are fetched.
  for (int64_t first = 0; first < rows; first += kRun) {
    const int64_t end = std::min(first + kRun, rows) * channels;
    for (int64_t channel = 0; channel < channels; channel += kLanes / 2) {
      const int64_t count = channels - channel;
      const auto centre = load_as_doubles(centres + channel, count);
      auto plain = load<Doubles>(sums + channel, count);
      auto products = load<Doubles>(sums + channels + channel, count);
      for (int64_t i = first * channels + channel; i < end; i += channels) {
        __builtin_prefetch(factors + i + kRun * channels);
        __builtin_prefetch(values + i + kRun * channels);
        const auto factor = load_as_doubles(factors + i, count);
        plain += factor;
        products = hn::MulAdd(factor, load_as_doubles(values + i, count) - centre, products);
      }
      store(sums + channel, plain, count);
      store(sums + channels + channel, products, count);
    }
  }
}

inline void batch_norm_backward(const float* gradients, const float* inputs, const float* terms, int64_t rows,
                                int64_t channels, float* results) {
  for (int64_t start = 0; start < rows * channels; start += channels) {
    for (int64_t channel = 0; channel < channels; channel += kLanes) {
      const int64_t count = channels - channel;
      const Vector mean = load(terms + channel, count);
      const Vector slope = load(terms + channels + channel, count);
      const Vector offset = load(terms + 2 * channels + channel, count);
      const Vector scale = load(terms + 3 * channels + channel, count);
      const Vector fit = hn::MulAdd(load(inputs + start + channel, count) - mean, slope, offset);
      store(results + start + channel, (load(gradients + start + channel, count) - fit) * scale, count);
    }
  }
}

}  // namespace lockstep::detail::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
