#pragma once

#include <cstdint>
#include <optional>

#include <ATen/core/Tensor.h>

namespace lockstep::detail {

/// Its logits are `scale * linear(features, weight, bias)`, or with a `cap`, that times their tanh. The weight and the
/// bias are taken in the type of the features.
struct OutputLayer {
  at::Tensor weight;
  at::Tensor bias = {};
  double scale = 1;
  std::optional<double> cap = {};
};

/// `mean_cross_entropy` of the layer's logits for a matrix of `features`, in at least float32. Only a bounded part of
/// the logits exists at a time. Ignored rows are skipped if `host_targets`, a copy of `targets`, is defined.
at::Tensor mean_linear_cross_entropy(const at::Tensor& features, const OutputLayer& layer, const at::Tensor& targets,
                                     const at::Tensor& host_targets, int64_t ignored);

}  // namespace lockstep::detail
