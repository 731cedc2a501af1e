#pragma once

#include <cstdint>
#include <vector>

#include <ATen/core/Tensor.h>

namespace lockstep::detail::exported {

enum class MaskKind : uint8_t { Unknown, HidesNothing, Causal, Other };

/// Consecutive tokens that see no others, and that no others see, such as a sample in a packed row.
struct Segment {
  int64_t row;
  int64_t start;
  int64_t length;
  MaskKind kind;
};

/// What is known of a mask for attention.
struct MaskLayout {
  MaskKind kind = MaskKind::Unknown;

  /// If each query sees one run of keys, the same in all heads: int64 [rows or 1, queries or 1, 2] on the host, with a
  /// `simd::Span` for each.
  at::Tensor spans;

  /// Those of each row of `spans` in turn. Empty unless some row has several.
  std::vector<Segment> segments;

  [[nodiscard]] bool needs_mask() const { return kind != MaskKind::HidesNothing && kind != MaskKind::Causal; }
};

/// Of a mask on the CPU with 2 or 4 dimensions, in booleans or in numbers to add.
MaskLayout layout_of_mask(const at::Tensor& expanded);

/// `spans` must be contiguous.
MaskLayout layout_of_spans(const at::Tensor& spans, int64_t keys);

}  // namespace lockstep::detail::exported
