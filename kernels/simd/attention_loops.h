#pragma once

// Queries are taken a band at a time, so the memory grows only with the keys, and a band skips those that it does not
// see. Its scores have a row for each key and a lane for each query, so no key is transposed, and no lanes are summed.

#include <array>
#include <cmath>
#include <vector>

#include <lockstep/kernels/simd/attention.h>
#include <lockstep/kernels/simd/product_loops.h>
#include <lockstep/kernels/simd/vectors.h>

HWY_BEFORE_NAMESPACE();
namespace lockstep::detail::simd::HWY_NAMESPACE {

/// Whole tiles of a product at either width. A larger band would waste more beside a causal diagonal.
inline constexpr int64_t kBandQueries = 48;

/// A number for each query of a band.
struct alignas(64) PerQuery : std::array<float, kBandQueries> {};

/// Room for so many rows, which this thread keeps.
template <int Place>
PerQuery* kept_rows(int64_t count) {
  thread_local std::vector<PerQuery> memory;
  memory.resize(std::max<size_t>(memory.size(), count));
  return memory.data();
}

HWY_INLINE void scale_row(const float* source, float factor, float* destination, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes)
    store(destination + i, load(source + i, count - i) * splat(factor), count - i);
}

inline float dot(const float* left, const float* right, int64_t count) {
  Vector sums = splat(0);
  for (int64_t i = 0; i < count; i += kLanes)
    sums = hn::MulAdd(load(left + i, count - i), load(right + i, count - i), sums);
  return sum_of_lanes(sums);
}

/// Some queries, and the keys that any of them sees. A group's heads take turns, so a band has few positions.
class Band {
 public:
  Band(const Head& head, int64_t first)
      : head_(head), queries_(std::min(kBandQueries, head.queries * head.group - first)), shared_{0, head.keys} {
    for (int64_t query = 0, position = first / head.group, member = first % head.group; query < queries_; ++query) {
      places_[query] = {position, member};
      const Span span = head.spans != nullptr ? head.spans[position]
                                              : Span{0, head.is_causal ? std::min(position + 1, head.keys) : head.keys};
      seen_ = query == 0 ? span : Span{std::min(seen_.first, span.first), std::max(seen_.end, span.end)};
      shared_ = {std::max(shared_.first, span.first), std::min(shared_.end, span.end)};
      firsts_[query] = static_cast<int32_t>(span.first);
      ends_[query] = static_cast<int32_t>(span.end);
      if (++member < head.group) continue;
      member = 0;
      ++position;
    }
  }

  [[nodiscard]] int64_t queries() const { return queries_; }
  [[nodiscard]] int64_t keys() const { return seen_.end - seen_.first; }

  [[nodiscard]] float* row(const Rows& rows, int64_t query) const {
    return rows.data + places_[query].position * rows.stride + places_[query].member * rows.head_stride;
  }

  /// The queries' rows, times `factor`, as one matrix.
  template <int Place>
  [[nodiscard]] Matrix gather(const Rows& rows, float factor) const {
    float* const copy = kept_rows<Place>(head_.width)->data();
    for (int64_t query = 0; query < queries_; ++query)
      scale_row(row(rows, query), factor, copy + query * head_.width, head_.width);
    return {copy, head_.width};
  }

  /// The product of each key's row with each query's.
  template <int Place>
  [[nodiscard]] PerQuery* pair(const Rows& of_keys, const Matrix& of_queries) const {
    PerQuery* const products = kept_rows<Place>(keys());
    multiply(
        Product{keys(), queries_, head_.width, seen(of_keys), of_queries.transposed(), products->data(), kBandQueries});
    return products;
  }

  /// Minus infinity where the query does not see the key.
  [[nodiscard]] PerQuery* scores(const Matrix& scaled_queries) const {
    using Integers = hn::RebindToSigned<Floats>;
    PerQuery* const products = pair<0>(head_.key, scaled_queries);
    for (int64_t key = seen_.first; key < seen_.end; ++key) {
      if (key >= shared_.first && key < shared_.end) continue;
      const auto place = hn::Set(Integers(), static_cast<int32_t>(key));
      for (int64_t i = 0; i < queries_; i += kLanes) {
        const auto is_seen = hn::AndNot(place < load<Integers>(&firsts_[i]), place < load<Integers>(&ends_[i]));
        float* const some = &products[key - seen_.first][i];
        store(some, hn::IfThenElse(hn::RebindMask(Floats(), is_seen), load(some), splat(-INFINITY)));
      }
    }
    return products;
  }

  /// Each query's row of `result` is its weighted sum of the keys' rows, times its factor.
  void mix_for_queries(const PerQuery* weights, const Rows& of_keys, const PerQuery& factors,
                       const Rows& result) const {
    float* const sums = kept_rows<1>(head_.width)->data();
    multiply(
        Product{queries_, head_.width, keys(), {weights->data(), 1, kBandQueries}, seen(of_keys), sums, head_.width});
    for (int64_t query = 0; query < queries_; ++query)
      scale_row(sums + query * head_.width, factors[query], row(result, query), head_.width);
  }

  void add_for_keys(const PerQuery* weights, const Matrix& of_queries, const Rows& result) const {
    float* const sums = result.data + seen_.first * result.stride;
    multiply(Product{keys(), head_.width, queries_, {weights->data(), kBandQueries}, of_queries, sums, result.stride}
                 .accumulating());
  }

 private:
  struct Place {
    int64_t position, member;
  };

  [[nodiscard]] Matrix seen(const Rows& of_keys) const {
    return {of_keys.data + seen_.first * of_keys.stride, of_keys.stride};
  }

  const Head& head_;
  int64_t queries_;
  Span seen_{};
  Span shared_;  ///< What all queries see, which may be nothing.
  std::array<Place, kBandQueries> places_;
  std::array<int32_t, kBandQueries> firsts_{}, ends_{};
};

inline void attend(const Head& head) {
  for (int64_t first = 0; first < head.queries * head.group; first += kBandQueries) {
    const Band band(head, first);
    const int64_t keys = band.keys();
    PerQuery* const weights = band.scores(band.gather<2>(head.query, head.scale));
    PerQuery shifts, sums, factors;
    for (int64_t i = 0; i < band.queries(); i += kLanes) {
      Vector most = splat(-INFINITY);
      // On x86, this gives its second operand if either is NaN.
      for (int64_t key = 0; key < keys; ++key) most = hn::Max(load(&weights[key][i]), most);
      // As in LibTorch, a query whose scores are all minus infinity attends to nothing.
      const Vector shift = hn::IfThenZeroElse(most == splat(-INFINITY), most);
      Vector terms = splat(0);
      for (int64_t key = 0; key < keys; ++key) {
        const Vector term = exponential(load(&weights[key][i]) - shift);
        store(&weights[key][i], term);
        terms += term;
      }
      const Vector sum = hn::IfThenElse(terms == splat(0), splat(1), terms);
      store(&shifts[i], shift);
      store(&sums[i], sum);
      store(&factors[i], splat(1) / sum);
    }
    for (int64_t query = 0; query < band.queries(); ++query)
      *band.row(head.log_sum, query) = shifts[query] + std::log(sums[query]);
    band.mix_for_queries(weights, head.value, factors, head.output);
  }
}

inline void attend_backward(const Head& head, const HeadGradients& gradients) {
  for (const Rows& sums : {gradients.key, gradients.value}) {
    for (int64_t key = 0; key < head.keys; ++key) std::fill_n(sums.data + key * sums.stride, head.width, 0.0F);
  }
  PerQuery log_sums{}, mean_slopes{}, scales;
  scales.fill(head.scale);
  for (int64_t first = 0; first < head.queries * head.group; first += kBandQueries) {
    const Band band(head, first);
    const Matrix scaled_queries = band.gather<2>(head.query, head.scale);
    const Matrix upstream = band.gather<3>(gradients.output, 1);
    for (int64_t query = 0; query < band.queries(); ++query) {
      log_sums[query] = *band.row(head.log_sum, query);
      mean_slopes[query] = dot(upstream.at(query, 0), band.row(head.output, query), head.width);
    }
    PerQuery* const weights = band.scores(scaled_queries);
    PerQuery* const slopes = band.pair<4>(head.value, upstream);
    for (int64_t key = 0, keys = band.keys(), queries = band.queries(); key < keys; ++key) {
      for (int64_t i = 0; i < queries; i += kLanes) {
        const Vector weight = exponential(load(&weights[key][i]) - load(&log_sums[i]));
        store(&weights[key][i], weight);
        store(&slopes[key][i], weight * (load(&slopes[key][i]) - load(&mean_slopes[i])));
      }
    }
    band.add_for_keys(weights, upstream, gradients.value);
    band.add_for_keys(slopes, scaled_queries, gradients.key);
    band.mix_for_queries(slopes, head.key, scales, gradients.query);
  }
}

}  // namespace lockstep::detail::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
