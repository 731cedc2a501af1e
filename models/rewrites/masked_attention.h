#pragma once

#include <optional>

#include <lockstep/models/rewrites/mask_layout.h>

namespace lockstep::detail::exported {

/// The arguments of `scaled_dot_product_attention`.
struct AttentionCall {
  at::Tensor query, key, value;
  std::optional<at::Tensor> mask;
  double dropout;
  bool is_causal;
  std::optional<double> scale;
  bool is_grouped;
};

/// Its result, in the cheapest way that the mask's `layout` allows. On the CPU, dropout draws the same numbers in each.
at::Tensor attend(AttentionCall call, const MaskLayout& layout);

}  // namespace lockstep::detail::exported
