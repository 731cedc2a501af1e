#pragma once

#include <optional>

#include <ATen/core/Tensor.h>

namespace lockstep::detail {

/// Differentiable attention, perhaps of grouped queries, in which each query sees one run of keys and costs only those.
/// `spans` is int64 and broadcasts to [rows, queries, 2]: each has a `simd::Span`. The result is undefined if the
/// tensors do not suit. This is null where attention is left to LibTorch.
inline at::Tensor (*attend_within_spans)(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                                         const at::Tensor& spans, std::optional<double> scale) = nullptr;

}  // namespace lockstep::detail
