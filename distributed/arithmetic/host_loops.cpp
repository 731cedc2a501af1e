#include <lockstep/distributed/arithmetic/host_loops.h>

#ifdef __x86_64__
#include <emmintrin.h>
#endif

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include <lockstep/distributed/backends/buffer.h>
#include <lockstep/distributed/backends/simd.h>

namespace lockstep::detail {
namespace {

using c10::ScalarType;

/// Short, so that the processor reads all the arrays at once and the summed gradient stays in the first-level cache.
constexpr int64_t kBlock = 64;
constexpr int64_t kLookAhead = 8 * kBlock;

/// The moments of an element that gets no gradient decay into denormal numbers and stay there, where arithmetic is
/// slow.
template <class Real>
LOCKSTEP_SIMD_INLINE Real flushed(Real value) {
  return std::abs(value) < std::numeric_limits<Real>::min() ? 0 : value;
}

/// Writes past the caches where it can. Taking each line from the other rank's cache first would cost up to three times
/// as much as the rest of the pass. `finish_streaming` must follow.
LOCKSTEP_SIMD_INLINE void stream_to(std::byte* replica, const void* values, size_t bytes) {
#ifdef __x86_64__
  if (reinterpret_cast<uintptr_t>(replica) % sizeof(__m128i) == 0 && bytes % sizeof(__m128i) == 0) {
    for (size_t i = 0; i < bytes / sizeof(__m128i); ++i) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(replica) + i,
                       _mm_loadu_si128(static_cast<const __m128i*>(values) + i));
    }
    return;
  }
#endif
  std::memcpy(replica, values, bytes);
}

void finish_streaming() {
#ifdef __x86_64__
  _mm_sfence();
#endif
}

template <class Real>
struct SgdLoop {
  Real lr, momentum, undamped, weight_decay;
  bool nesterov, starts_momentum;

  explicit SgdLoop(const SgdStep& step)
      : lr(static_cast<Real>(step.lr)),
        momentum(static_cast<Real>(step.momentum)),
        undamped(static_cast<Real>(1 - step.dampening)),
        weight_decay(static_cast<Real>(step.weight_decay)),
        nesterov(step.nesterov),
        starts_momentum(step.starts_momentum) {}

  LOCKSTEP_SIMD_INLINE void operator()(int64_t count, Real* __restrict parameter, Real* __restrict gradient,
                                       Real* __restrict velocity, Real* /*unused*/) const {
    if (weight_decay != 0) {
      for (int64_t i = 0; i < count; ++i) gradient[i] += weight_decay * parameter[i];
    }
    if (momentum != 0) {
      for (int64_t i = 0; i < count; ++i) {
        velocity[i] = starts_momentum ? gradient[i] : flushed(momentum * velocity[i] + undamped * gradient[i]);
        gradient[i] = nesterov ? gradient[i] + momentum * velocity[i] : velocity[i];
      }
    }
    for (int64_t i = 0; i < count; ++i) parameter[i] -= lr * gradient[i];
  }
};

template <class Real>
struct AdamLoop {
  Real kept, penalty, beta1, rest1, beta2, rest2, eps, step_size, unbias_root;

  explicit AdamLoop(const AdamStep& step)
      : kept(static_cast<Real>(step.decouples_decay ? 1 - step.lr * step.weight_decay : 1)),
        penalty(static_cast<Real>(step.decouples_decay ? 0 : step.weight_decay)),
        beta1(static_cast<Real>(step.beta1)),
        rest1(static_cast<Real>(1 - step.beta1)),
        beta2(static_cast<Real>(step.beta2)),
        rest2(static_cast<Real>(1 - step.beta2)),
        eps(static_cast<Real>(step.eps)),
        step_size(static_cast<Real>(step.lr / (1 - std::pow(step.beta1, step.number)))),
        unbias_root(static_cast<Real>(1 / std::sqrt(1 - std::pow(step.beta2, step.number)))) {}

  LOCKSTEP_SIMD_INLINE void operator()(int64_t count, Real* __restrict parameter, Real* __restrict gradient,
                                       Real* __restrict mean, Real* __restrict mean_square) const {
    if (penalty != 0) {
      for (int64_t i = 0; i < count; ++i) gradient[i] += penalty * parameter[i];
    }
    for (int64_t i = 0; i < count; ++i) {
      mean[i] = flushed(beta1 * mean[i] + rest1 * gradient[i]);
      mean_square[i] = flushed(beta2 * mean_square[i] + rest2 * gradient[i] * gradient[i]);
      const Real change = step_size * mean[i] / (std::sqrt(mean_square[i]) * unbias_root + eps);
      parameter[i] = parameter[i] * kept - change;
    }
  }
};

template <class Element, class Real>
LOCKSTEP_SIMD_INLINE void sum_block(const WeightedSum& sum, int64_t first, int64_t count, Real* __restrict result) {
  const auto* source = reinterpret_cast<const Element*>(sum.terms[0]) + first;
  auto factor = static_cast<Real>(sum.factors[0]);
  for (int64_t i = 0; i < count; ++i) result[i] = factor * static_cast<Real>(source[i]);
  for (size_t term = 1; term < sum.terms.size(); ++term) {
    source = reinterpret_cast<const Element*>(sum.terms[term]) + first;
    factor = static_cast<Real>(sum.factors[term]);
    for (int64_t i = 0; i < count; ++i) result[i] += factor * static_cast<Real>(source[i]);
  }
}

template <class Element, class Real>
LOCKSTEP_SIMD_INLINE void sum_as(const Buffer& result, const WeightedSum& sum) {
  constexpr int64_t kLength = 8 * kBlock;
  alignas(64) std::array<Real, kLength> block;
  for (int64_t first = 0; first < result.count; first += kLength) {
    const int64_t count = std::min(kLength, result.count - first);
    sum_block<Element>(sum, first, count, block.data());
    auto* const elements = reinterpret_cast<Element*>(result.data) + first;
    for (int64_t i = 0; i < count; ++i) elements[i] = static_cast<Element>(block[i]);
  }
}

LOCKSTEP_SIMD_CLONES void weighted_sum(const Buffer& result, const WeightedSum& sum) {
  if (result.type == ScalarType::Float) sum_as<float, float>(result, sum);
  if (result.type == ScalarType::Double) sum_as<double, double>(result, sum);
  if (result.type == ScalarType::Half) sum_as<c10::Half, float>(result, sum);
  if (result.type == ScalarType::BFloat16) sum_as<c10::BFloat16, float>(result, sum);
}

template <class Element, class Real, class Rule>
LOCKSTEP_SIMD_INLINE void update_block(const UpdateRun& run, const Rule& rule, int64_t first, int64_t count) {
  alignas(64) std::array<Real, kBlock> gradient;
  sum_block<Element>(run.gradients, first, count, gradient.data());
  const auto scale = static_cast<Real>(run.gradient_scale);
  for (int64_t i = 0; i < count; ++i) gradient[i] *= scale;

  const auto moment = [&](size_t which) {
    return run.moments[which] ? reinterpret_cast<Real*>(run.moments[which]) + first : nullptr;
  };
  auto* parameter = reinterpret_cast<Element*>(run.parameter.data) + first;
  if constexpr (std::is_same_v<Element, Real>) {
    rule(count, parameter, gradient.data(), moment(0), moment(1));
  } else {
    Real* __restrict const master = reinterpret_cast<Real*>(run.master) + first;
    for (int64_t i = 0; i < count; ++i) {
      const auto present = static_cast<Real>(parameter[i]);
      master[i] = static_cast<Real>(static_cast<Element>(master[i])) == present ? master[i] : present;
    }
    rule(count, master, gradient.data(), moment(0), moment(1));
    for (int64_t i = 0; i < count; ++i) parameter[i] = static_cast<Element>(master[i]);
  }
  for (std::byte* replica : run.replicas)
    stream_to(replica + first * sizeof(Element), parameter, count * sizeof(Element));
}

/// The pass is bound by the latency of other cores' caches, and the hardware's prefetching stops at every page.
template <class Element, class Real>
LOCKSTEP_SIMD_INLINE void prefetch_block(const UpdateRun& run, int64_t first) {
  const auto fetch = [first](const std::byte* start, size_t width) {
    for (size_t byte = 0; byte < kBlock * width; byte += kCacheLine) __builtin_prefetch(start + first * width + byte);
  };
  for (const std::byte* gradient : run.gradients.terms) fetch(gradient, sizeof(Element));
  fetch(run.parameter.data, sizeof(Element));
  if constexpr (!std::is_same_v<Element, Real>) fetch(run.master, sizeof(Real));
  for (const std::byte* moment : run.moments) {
    if (moment != nullptr) fetch(moment, sizeof(Real));
  }
}

template <class Element, class Real, template <class> class Rule, class Step>
LOCKSTEP_SIMD_INLINE void update_as(const UpdateRun& run, const Step& step) {
  const Rule<Real> rule(step);
  int64_t first = 0;
  for (; first + kBlock <= run.parameter.count; first += kBlock) {
    if (first + kLookAhead + kBlock <= run.parameter.count) prefetch_block<Element, Real>(run, first + kLookAhead);
    update_block<Element, Real>(run, rule, first, kBlock);
  }
  update_block<Element, Real>(run, rule, first, run.parameter.count % kBlock);
}

template <template <class> class Rule, class Step>
LOCKSTEP_SIMD_INLINE void update(const UpdateRun& run, const Step& step) {
  if (run.parameter.type == ScalarType::Float) update_as<float, float, Rule>(run, step);
  if (run.parameter.type == ScalarType::Double) update_as<double, double, Rule>(run, step);
  if (run.parameter.type == ScalarType::Half) update_as<c10::Half, float, Rule>(run, step);
  if (run.parameter.type == ScalarType::BFloat16) update_as<c10::BFloat16, float, Rule>(run, step);
}

LOCKSTEP_SIMD_CLONES void update_by(const UpdateRun& run, const SgdStep& step) {
  update<SgdLoop>(run, step);
}

LOCKSTEP_SIMD_CLONES void update_by(const UpdateRun& run, const AdamStep& step) {
  update<AdamLoop>(run, step);
}

template <class Element>
LOCKSTEP_SIMD_INLINE double squares_as(const Buffer& values) {
  constexpr int64_t kLanes = 32;  // Fixed, so that the order of the sum does not depend on the vector width.
  std::array<double, kLanes> sums{};
  const auto* elements = reinterpret_cast<const Element*>(values.data);
  const auto square = [&](int64_t i) { return static_cast<double>(elements[i]) * static_cast<double>(elements[i]); };
  int64_t first = 0;
  for (; first + kLanes <= values.count; first += kLanes) {
    for (int64_t lane = 0; lane < kLanes; ++lane) sums[lane] += square(first + lane);
  }
  for (; first < values.count; ++first) sums[0] += square(first);
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

LOCKSTEP_SIMD_CLONES double squares(const Buffer& values) {
  if (values.type == ScalarType::Double) return squares_as<double>(values);
  if (values.type == ScalarType::Half) return squares_as<c10::Half>(values);
  if (values.type == ScalarType::BFloat16) return squares_as<c10::BFloat16>(values);
  return squares_as<float>(values);
}

}  // namespace

void apply_update(const UpdateRun& run, const FusedStep& step) {
  std::visit([&](const auto& chosen) { update_by(run, chosen); }, step);
  finish_streaming();
}

void sum_into(const Buffer& result, const WeightedSum& sum) {
  weighted_sum(result, sum);
}

double sum_squares(const Buffer& values) {
  return squares(values);
}

}  // namespace lockstep::detail
