#include <lockstep/models/rewrites/mask_layout.h>

#include <algorithm>
#include <span>
#include <string_view>

#include <ATen/ops/empty.h>

#include <lockstep/formats/weights.h>
#include <lockstep/kernels/simd/attention.h>
#include <lockstep/torch_internals/deferred_tensor.h>

namespace lockstep::detail::exported {
namespace {

using simd::Span;

MaskKind kind_of_spans(std::span<const Span> queries, Span keys) {
  if (std::ranges::count(queries, keys) == std::ssize(queries)) return MaskKind::HidesNothing;
  if (queries.size() == 1) return MaskKind::Other;  // It may stand for all queries.
  for (int64_t end = keys.first; const Span& span : queries) {
    if (span != Span{keys.first, std::min(++end, keys.end)}) return MaskKind::Other;
  }
  return MaskKind::Causal;
}

void add_segments(int64_t row, std::span<const Span> tokens, std::vector<Segment>& segments) {
  // The first key that this query or a later one sees.
  std::vector<int64_t> reach_back(tokens.size() + 1, std::ssize(tokens));
  for (size_t token = tokens.size(); token-- > 0;)
    reach_back[token] = std::min(reach_back[token + 1], tokens[token].first);
  for (int64_t start = 0, end = 0, reach = 0; const Span& span : tokens) {
    reach = std::max(reach, span.end);
    ++end;
    if (reach > end || reach_back[end] < end) continue;
    segments.push_back({row, start, end - start, kind_of_spans(tokens.subspan(start, end - start), {start, end})});
    start = end;
  }
}

/// Undefined if a query sees no key, or several runs.
at::Tensor spans_of(const at::Tensor& visible) {
  const int64_t keys = visible.size(-1);
  at::Tensor spans = at::empty({visible.numel() / keys, 2}, at::kLong);
  auto* const found = static_cast<Span*>(spans.mutable_data_ptr());
  const auto* const flags = static_cast<const char*>(visible.const_data_ptr());
  for (int64_t query = 0; query < spans.size(0); ++query) {
    const std::string_view row(flags + query * keys, keys);
    const size_t first = row.find_first_not_of('\0');
    const size_t end = std::min(row.find('\0', first), row.size());
    if (first == std::string_view::npos || row.find_first_not_of('\0', end) != std::string_view::npos) return {};
    found[query] = {static_cast<int64_t>(first), static_cast<int64_t>(end)};
  }
  return spans.view({-1, visible.size(-2), 2});
}

}  // namespace

MaskLayout layout_of_spans(const at::Tensor& spans, int64_t keys) {
  MaskLayout layout{.spans = spans};
  const int64_t queries = spans.size(1);
  for (int64_t row = 0; row < spans.size(0); ++row) {
    const std::span of_row(static_cast<const Span*>(spans.const_data_ptr()) + row * queries, queries);
    const MaskKind kind = kind_of_spans(of_row, {0, keys});
    layout.kind = row == 0 || kind == layout.kind ? kind : MaskKind::Other;
    if (queries == keys) add_segments(row, of_row, layout.segments);
  }
  if (std::ssize(layout.segments) == spans.size(0)) layout.segments.clear();
  return layout;
}

MaskLayout layout_of_mask(const at::Tensor& expanded) {
  const at::Tensor mask = distinct_elements(expanded, expanded);
  const at::Tensor visible = mask.is_floating_point() ? mask.eq(0) : with_memory(mask);
  if (visible.all().item<bool>()) return {MaskKind::HidesNothing};
  constexpr double kLowestHalf = -65504;
  const bool hides_wholly = !mask.is_floating_point() || mask.le(kLowestHalf).ne(visible).all().item<bool>();
  const at::Tensor spans = hides_wholly ? spans_of(visible.contiguous()) : at::Tensor();
  if (!spans.defined()) return {MaskKind::Other};
  const MaskLayout layout = layout_of_spans(spans, mask.size(-1));
  const bool has_heads = mask.dim() == 4 && mask.size(1) > 1;
  return has_heads ? MaskLayout{layout.kind} : layout;
}

}  // namespace lockstep::detail::exported
