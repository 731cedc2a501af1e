#pragma once

#include <cstdint>

#include <lockstep/kernels/avx2/target.h>

namespace lockstep::detail::avx2 {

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

/// Fills `output` and `log_sum`.
LOCKSTEP_AVX2 void attend(const Head& head);

/// Fills the other gradients from that of the output.
LOCKSTEP_AVX2 void attend_backward(const Head& head, const HeadGradients& gradients);

}  // namespace lockstep::detail::avx2
