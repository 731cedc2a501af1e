#pragma once

#include <cstdint>

namespace lockstep::detail::simd {

/// A row of `Head::width` consecutive elements for each position, and for each head of a group.
struct Rows {
  float* data;
  int64_t stride;
  int64_t head_stride;
};

/// The keys that a query sees. There is at least one.
struct Span {
  int64_t first;
  int64_t end;

  bool operator==(const Span&) const = default;
};

/// One head of keys and values in one row of a batch, with the heads of queries that share it:
/// output = softmax(scale * query * key^T) * value. No size is 0.
struct Head {
  int64_t queries;
  int64_t keys;
  int64_t width;
  int64_t group;
  float scale;
  bool is_causal;     ///< Query i then sees keys 0 to i.
  const Span* spans;  ///< Null, or one for each query.
  Rows query, key, value, output;

  /// For each query, the logarithm of its softmax's denominator.
  Rows log_sum;
};

struct HeadGradients {
  Rows query, key, value, output;
};

}  // namespace lockstep::detail::simd
