#pragma once

// Queries are taken a band at a time, so the memory grows only with the keys, and a causal band skips the later ones.

#include <cmath>
#include <vector>

#include <lockstep/kernels/simd/activations_loops.h>
#include <lockstep/kernels/simd/attention.h>
#include <lockstep/kernels/simd/product_loops.h>
#include <lockstep/kernels/simd/vectors.h>

HWY_BEFORE_NAMESPACE();
namespace lockstep::detail::simd::HWY_NAMESPACE {

inline constexpr int64_t kBandQueries = 48;

inline Matrix rows_from(const Rows& rows, int64_t first = 0) {
  return {rows.data + first * rows.stride, rows.stride};
}

/// A number for each pair of some queries and the keys that any of them sees.
struct Band {
  const Head& head;
  int64_t first;
  int64_t queries = std::min(kBandQueries, head.queries - first);
  int64_t keys = seen_by(queries - 1);

  /// Rows hold whole vectors, and lie an odd number of them apart so that they do not compete for the cache.
  int64_t stride = ((keys + kLanes - 1) / kLanes | 1) * kLanes;

  [[nodiscard]] int64_t seen_by(int64_t query) const {
    return head.is_causal ? std::min(head.keys, first + query + 1) : head.keys;
  }

  /// The products of these queries' rows of `left` with the keys' rows of `right`, in memory that this thread keeps.
  template <int Place>
  [[nodiscard]] float* pair(const Rows& left, const Rows& right) const {
    thread_local std::vector<float> memory;
    memory.resize(std::max<size_t>(memory.size(), queries * stride));
    multiply({queries, keys, head.width, rows_from(left, first), rows_from(right).transposed(), memory.data(), stride});
    return memory.data();
  }

  void mix_for_queries(const float* weights, const Rows& of_keys, const Rows& result) const {
    multiply({queries,
              head.width,
              keys,
              {weights, stride},
              rows_from(of_keys),
              result.data + first * result.stride,
              result.stride});
  }

  void add_for_keys(const float* weights, const Rows& of_queries, const Rows& result) const {
    multiply(Product{
        keys, head.width, queries, {weights, 1, stride}, rows_from(of_queries, first), result.data, result.stride}
                 .accumulating());
  }
};

/// Scales the scores that the query sees, and hides the rest. Returns their count, rounded up to whole vectors.
inline int64_t scale_and_hide(const Band& band, int64_t query, float* scores) {
  const int64_t seen = band.seen_by(query);
  int64_t i = 0;
  for (; i < seen; i += kLanes)
    store(scores + i, fill_after(seen - i, load(scores + i) * splat(band.head.scale), -INFINITY));
  std::fill(scores + i, scores + band.stride, 0.0F);
  return i;
}

inline float dot(const float* left, const float* right, int64_t count) {
  Vector sums = splat(0);
  for (int64_t i = 0; i < count; i += kLanes)
    sums = hn::MulAdd(load(left + i, count - i), load(right + i, count - i), sums);
  return sum_of_lanes(sums);
}

inline void attend(const Head& head) {
  for (int64_t first = 0; first < head.queries; first += kBandQueries) {
    const Band band{head, first};
    float* const weights = band.pair<0>(head.query, head.key);
    for (int64_t query = 0; query < band.queries; ++query) {
      float* const row = weights + query * band.stride;
      const int64_t length = scale_and_hide(band, query, row);
      // As in LibTorch, a query whose scores are all minus infinity attends to nothing.
      const float most = largest(row, length);
      const float shift = most == -INFINITY ? 0 : most;
      const float terms = exponentials(row, shift, 1, row, length);
      const float sum = terms == 0 ? 1 : terms;
      head.log_sum.data[(first + query) * head.log_sum.stride] = shift + std::log(sum);
      for (int64_t i = 0; i < length; i += kLanes) store(row + i, load(row + i) * splat(1 / sum));
    }
    band.mix_for_queries(weights, head.value, head.output);
  }
}

inline void attend_backward(const Head& head, const HeadGradients& gradients) {
  for (const Rows& sums : {gradients.key, gradients.value}) {
    for (int64_t key = 0; key < head.keys; ++key) std::fill_n(sums.data + key * sums.stride, head.width, 0.0F);
  }
  for (int64_t first = 0; first < head.queries; first += kBandQueries) {
    const Band band{head, first};
    float* const weights = band.pair<0>(head.query, head.key);
    float* const slopes = band.pair<1>(gradients.output, head.value);
    for (int64_t query = 0; query < band.queries; ++query) {
      float* const row = weights + query * band.stride;
      float* const row_slopes = slopes + query * band.stride;
      const int64_t length = scale_and_hide(band, query, row);
      exponentials(row, *rows_from(head.log_sum, first + query).data, 1, row, length);
      const Vector mean_slope = splat(
          dot(rows_from(gradients.output, first + query).data, rows_from(head.output, first + query).data, head.width));
      for (int64_t i = 0; i < band.keys; i += kLanes) {
        store(row_slopes + i, load(row + i) * (load(row_slopes + i) - mean_slope) * splat(head.scale));
      }
    }
    band.add_for_keys(weights, gradients.output, gradients.value);
    band.add_for_keys(slopes, head.query, gradients.key);
    band.mix_for_queries(slopes, head.key, gradients.query);
  }
}

}  // namespace lockstep::detail::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
