#include <lockstep/models/rewrites/masked_attention.h>

#include <cmath>
#include <utility>

#include <ATen/Parallel.h>
#include <ATen/SDPBackend.h>
#include <ATen/autocast_mode.h>
#include <ATen/ops/_fused_sdp_choice.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/scaled_dot_product_attention.h>

#include <lockstep/kernels/attention.h>

namespace lockstep::detail::exported {
namespace {

void simplify_mask(AttentionCall& call, const MaskLayout& layout) {
  if (layout.needs_mask()) return;
  call.mask.reset();
  call.is_causal = layout.kind == MaskKind::Causal;
}

/// Some fused kernels take no grouped queries. Those of the CPU give each thread whole heads of keys in backward.
bool is_fast_in_groups(const AttentionCall& call) {
  if (call.key.is_cpu() && call.key.size(0) * call.key.size(1) < at::get_num_threads()) return false;
  return at::_fused_sdp_choice(call.query, call.key, call.value, call.mask, call.dropout, call.is_causal, call.scale,
                               true) != static_cast<int64_t>(at::SDPBackend::math);
}

void repeat_keys(AttentionCall& call) {
  if (!std::exchange(call.is_grouped, false)) return;
  for (at::Tensor* each : {&call.key, &call.value})
    *each = each->repeat_interleave(call.query.size(-3) / each->size(-3), -3);
}

at::Tensor attend_at_once(AttentionCall call) {
  if (call.is_grouped && !is_fast_in_groups(call)) repeat_keys(call);
  return at::scaled_dot_product_attention(call.query, call.key, call.value, call.mask, call.dropout, call.is_causal,
                                          call.scale, call.is_grouped);
}

/// `kept` is 1 for each weight that dropout leaves, and otherwise 0.
at::Tensor attend_dropping(AttentionCall call, const at::Tensor& kept) {
  repeat_keys(call);
  const double scale = call.scale.value_or(1 / std::sqrt(call.query.size(-1)));
  const at::Tensor hidden = call.mask->is_floating_point() ? call.mask->ne(0) : call.mask->logical_not();
  const at::Tensor weights = call.query.mul(scale).matmul(call.key.mT()).masked_fill_(hidden, -INFINITY).softmax(-1);
  return weights.mul(kept.to(at::kBool)).matmul(call.value).div(1 - call.dropout);
}

at::Tensor attend_by_segment(const AttentionCall& whole, const MaskLayout& layout) {
  const int64_t batch = whole.query.size(0);
  const int64_t heads = whole.query.size(1);
  const int64_t tokens = whole.query.size(2);
  const int64_t rows = layout.spans.size(0);
  std::vector<int64_t> lengths;
  lengths.reserve(layout.segments.size());
  for (const Segment& segment : layout.segments) lengths.push_back(segment.length);
  // Rows with segments of their own are laid end to end. A split has one gradient, where each slice would have its own.
  const auto split = [&](const at::Tensor& tensor) {
    return tensor.transpose(1, 2)
        .reshape({batch / rows, rows * tokens, tensor.size(1), tensor.size(3)})
        .split_with_sizes(lengths, 1);
  };
  const std::vector<at::Tensor> queries = split(whole.query), keys = split(whole.key), values = split(whole.value);
  // These are the numbers that LibTorch draws for the whole square.
  const at::Tensor kept = whole.dropout > 0 && whole.query.is_cpu()
                              ? at::empty({batch, heads, tokens, tokens}, at::kInt).bernoulli_(1 - whole.dropout)
                              : at::Tensor();

  std::vector<at::Tensor> results;
  for (const Segment& segment : layout.segments) {
    const auto block_of = [&](const at::Tensor& square) {
      return (rows > 1 ? square.narrow(0, segment.row, 1) : square)
          .narrow(-2, segment.start, segment.length)
          .narrow(-1, segment.start, segment.length);
    };
    AttentionCall call = whole;
    call.query = queries[results.size()].transpose(1, 2);
    call.key = keys[results.size()].transpose(1, 2);
    call.value = values[results.size()].transpose(1, 2);
    if (!kept.defined()) simplify_mask(call, {segment.kind});
    if (call.mask) call.mask = block_of(*call.mask);
    results.push_back((kept.defined() ? attend_dropping(call, block_of(kept)) : attend_at_once(call)).transpose(1, 2));
  }
  return at::cat(results, 1).view({batch, tokens, heads, whole.value.size(3)}).transpose(1, 2);
}

bool suits_segments(const AttentionCall& call, const MaskLayout& layout) {
  if (layout.segments.empty()) return false;
  // `attend_dropping` would round the scores to 16 bits, which LibTorch does not.
  if (call.query.is_cpu()) return call.dropout == 0 || (call.dropout < 1 && call.query.element_size() > 2);
  // A GPU computes about so many masked pairs in the time that the host takes for one more call.
  constexpr int64_t kPairsPerCall = int64_t{1} << 18U;
  return call.query.size(0) * call.query.size(2) * call.key.size(2) >= kPairsPerCall * std::ssize(layout.segments);
}

bool has_rows_and_heads(const AttentionCall& call) {
  const auto fits = [&](const at::Tensor& each) { return each.dim() == 4 && each.size(0) == call.query.size(0); };
  return fits(call.query) && fits(call.key) && fits(call.value) && call.query.size(1) >= call.key.size(1) &&
         call.query.size(1) >= call.value.size(1);
}

}  // namespace

at::Tensor attend(AttentionCall call, const MaskLayout& layout) {
  // The types decide which kernels there are.
  if (const c10::DeviceType device = call.query.device().type(); at::autocast::is_autocast_enabled(device)) {
    for (at::Tensor* each : {&call.query, &call.key, &call.value})
      *each = at::autocast::cached_cast(at::autocast::get_autocast_dtype(device), *each, device);
  }
  simplify_mask(call, layout);
  if (!call.mask || !layout.spans.defined() || !has_rows_and_heads(call)) return attend_at_once(call);
  if (attend_within_spans != nullptr && call.dropout == 0) {
    at::Tensor result = attend_within_spans(call.query, call.key, call.value, layout.spans, call.scale);
    if (result.defined()) return result;
  }
  return suits_segments(call, layout) ? attend_by_segment(call, layout) : attend_at_once(call);
}

}  // namespace lockstep::detail::exported
