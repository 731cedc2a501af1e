#pragma once

#include <cstdint>

namespace lockstep::detail::simd {

/// A row of `Head::width` consecutive elements for each position.
struct Rows {
  float* data;
  int64_t stride;
};

/// One head of one sample: output = softmax(scale * query * key^T) * value. No size is 0.
struct Head {
  int64_t queries;
  int64_t keys;
  int64_t width;
  float scale;
  bool is_causal;  ///< Query i then sees keys 0 to i.
  Rows query, key, value, output;

  /// For each query, the logarithm of its softmax's denominator.
  Rows log_sum;
};

struct HeadGradients {
  Rows query, key, value, output;
};

}  // namespace lockstep::detail::simd
