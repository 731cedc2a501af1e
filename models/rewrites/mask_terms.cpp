#include <lockstep/models/rewrites/mask_terms.h>

#include <algorithm>
#include <map>

#include <ATen/ops/empty.h>

#include <lockstep/kernels/simd/attention.h>

namespace lockstep::detail::exported {
namespace {

/// Whether it has at most one element along that axis from the end.
bool is_broadcast(const TensorMeta& tensor, size_t axis) {
  const std::vector<Size>& sizes = tensor.sizes;
  if (sizes.size() < axis) return true;
  const Size& size = sizes[sizes.size() - axis];
  return size.is_fixed && size.example == 1;
}

/// Keeps the keys that stand in that relation to their query. Fails if a span's keys are out of order, or none is left.
bool narrow_spans(std::span<simd::Span> spans, std::span<const int64_t> of_keys, const int64_t* of_queries,
                  MaskTerms::Relation relation) {
  std::vector<int64_t> descents(of_keys.size());
  for (size_t key = 1; key < of_keys.size(); ++key)
    descents[key] = descents[key - 1] + (of_keys[key] < of_keys[key - 1] ? 1 : 0);
  for (simd::Span& span : spans) {
    if (descents[span.first] != descents[span.end - 1]) return false;
    const auto [lower, upper] = std::equal_range(of_keys.data() + span.first, of_keys.data() + span.end, *of_queries++);
    if (!relation.below) span.first = (relation.equal ? lower : upper) - of_keys.data();
    if (!relation.above) span.end = (relation.equal ? upper : lower) - of_keys.data();
    if (span.first == span.end) return false;
  }
  return true;
}

}  // namespace

std::optional<MaskTerms> MaskTerms::of(ValueId mask, const Links& links) {
  MaskTerms terms;
  if (!terms.add(Operand::of_value(mask), links) || terms.comparisons_.empty()) return std::nullopt;
  return terms;
}

bool MaskTerms::add(const Operand& term, const Links& links) {
  constexpr size_t kKeys = 1, kQueries = 2, kHeads = 3;
  const TensorMeta* const meta = links.tensor(term);
  if (meta == nullptr || meta->type != at::kBool) return false;
  if (is_broadcast(*meta, kKeys) || is_broadcast(*meta, kQueries)) {
    flags_.push_back(term.value);
    return true;
  }
  const Node* const node = links.maker(term);
  if (node == nullptr) return false;
  if (node->is_any({"aten::__and__", "aten::bitwise_and", "aten::logical_and"}))
    return add(node->inputs[0], links) && add(node->inputs[1], links);
  if (node->is("aten::expand")) return add(node->inputs[0], links);
  if (const Operand earlier = links.behind_no_ops(term); earlier.value != term.value) return add(earlier, links);

  const auto is_along = [&](const Operand& operand, size_t axis) {
    const TensorMeta* const side = links.tensor(operand);
    return side != nullptr && side->type == at::kLong && is_broadcast(*side, kHeads) &&
           is_broadcast(*side, kKeys + kQueries - axis);
  };
  static const std::map<std::string_view, Relation> kRelations{{"aten::lt", {true, false, false}},
                                                               {"aten::le", {true, true, false}},
                                                               {"aten::eq", {false, true, false}},
                                                               {"aten::ge", {false, true, true}},
                                                               {"aten::gt", {false, false, true}}};
  for (const auto& [name, relation] : kRelations) {
    if (!node->is(name)) continue;
    const size_t keys_at = is_along(node->inputs[0], kKeys) ? 0 : 1;
    if (!is_along(node->inputs[keys_at], kKeys) || !is_along(node->inputs[1 - keys_at], kQueries)) return false;
    comparisons_.insert(name == "aten::eq" ? comparisons_.begin() : comparisons_.end(),
                        {node->inputs[keys_at].value, node->inputs[1 - keys_at].value,
                         keys_at == 0 ? relation : Relation{relation.above, relation.equal, relation.below}});
    return true;
  }
  return false;
}

std::vector<ValueId> MaskTerms::operands() const {
  std::vector<ValueId> operands;
  for (const Comparison& each : comparisons_) operands.insert(operands.end(), {each.of_keys, each.of_queries});
  operands.insert(operands.end(), flags_.begin(), flags_.end());
  return operands;
}

MaskLayout MaskTerms::layout(std::span<const c10::IValue> values) const {
  for (const c10::IValue& flags : values.last(flags_.size())) {
    if (!flags.toTensor().all().item<bool>()) return {};
  }
  const int64_t keys = values[0].toTensor().size(-1);
  const int64_t queries = values[1].toTensor().size(-2);
  std::vector<at::Tensor> sides;
  int64_t rows = 1;
  for (const c10::IValue& side : values.first(2 * comparisons_.size())) {
    if (side.toTensor().numel() == 0) return {};
    sides.push_back(side.toTensor().reshape({-1, sides.size() % 2 == 0 ? keys : queries}).contiguous());
    rows = std::max(rows, sides.back().size(0));
  }

  at::Tensor spans = at::empty({rows, queries, 2}, at::kLong);
  for (int64_t row = 0; row < rows; ++row) {
    const std::span of_row(static_cast<simd::Span*>(spans.mutable_data_ptr()) + row * queries, queries);
    std::ranges::fill(of_row, simd::Span{0, keys});
    const auto integers = [&](size_t side) { return sides[side][row % sides[side].size(0)].const_data_ptr<int64_t>(); };
    for (size_t term = 0; term < comparisons_.size(); ++term) {
      const std::span of_keys(integers(2 * term), keys);
      if (!narrow_spans(of_row, of_keys, integers(2 * term + 1), comparisons_[term].relation)) return {};
    }
  }
  return layout_of_spans(spans, keys);
}

}  // namespace lockstep::detail::exported
