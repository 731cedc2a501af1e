// Scaled dot-product attention without dropout, whose small products MKL computes slowly on AMD's processors.

#include <lockstep/kernels/attention.h>

#include <cmath>

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward_cpu_dispatch.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_cpu_dispatch.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>

#include <lockstep/kernels/replacements.h>

namespace lockstep::detail {
namespace {

/// Tensors are [batch, heads, positions, width].
struct Attention {
  const at::Tensor& query;
  const at::Tensor& key;
  const at::Tensor& value;
  bool is_causal;

  /// LibTorch's masks are of floats. So spans can travel in their place, and its operator's derivative serves them too.
  at::Tensor mask;
  std::optional<double> scale;

  static bool has_rows(const at::Tensor& tensor) {
    return has_host_floats(tensor) && tensor.dim() == 4 && (tensor.stride(3) == 1 || tensor.size(3) == 1);
  }

  [[nodiscard]] bool has_spans() const { return mask.defined() && mask.scalar_type() == at::kLong; }

  [[nodiscard]] bool suits(double dropout) const {
    return dropout == 0 && has_rows(query) && has_rows(key) && has_rows(value) && key.sizes() == value.sizes() &&
           query.size(0) == key.size(0) && query.size(1) % key.size(1) == 0 && query.size(3) == key.size(3) &&
           (has_spans() || (!mask.defined() && head_count() >= at::get_num_threads()));
  }

  [[nodiscard]] int64_t head_count() const { return key.size(0) * key.size(1); }

  /// Of a tensor with the heads of the keys or of the queries.
  [[nodiscard]] simd::Rows rows_of(const at::Tensor& tensor, int64_t head) const {
    const int64_t first = head % key.size(1) * (tensor.size(1) / key.size(1));
    const int64_t start = head / key.size(1) * tensor.stride(0) + first * tensor.stride(1);
    return {const_cast<float*>(tensor.const_data_ptr<float>()) + start, tensor.stride(2), tensor.stride(1)};
  }

  [[nodiscard]] simd::Head head(int64_t number, const at::Tensor& output, const at::Tensor& log_sum) const {
    const auto* const spans = has_spans() ? static_cast<const simd::Span*>(mask.const_data_ptr()) : nullptr;
    return {query.size(2),
            key.size(2),
            query.size(3),
            query.size(1) / key.size(1),
            static_cast<float>(scale.value_or(1 / std::sqrt(query.size(3)))),
            is_causal,
            spans == nullptr ? nullptr : spans + number / key.size(1) * query.size(2),
            rows_of(query, number),
            rows_of(key, number),
            rows_of(value, number),
            rows_of(output, number),
            rows_of(log_sum, number)};
  }

  template <class Work>
  void for_each_head(const Work& work) const {
    at::parallel_for(0, head_count(), 1, [&](int64_t begin, int64_t end) {
      for (int64_t number = begin; number < end; ++number) work(number);
    });
    ++replaced_calls;
  }
};

/// A position's heads lie side by side, as the projections before and after want them.
at::Tensor empty_by_position(at::IntArrayRef sizes) {
  std::vector<int64_t> in_memory = sizes.vec();
  std::swap(in_memory[1], in_memory[2]);
  return at::empty(in_memory, at::kFloat).transpose(1, 2);
}

std::tuple<at::Tensor, at::Tensor> attention_kernel(const at::Tensor& query, const at::Tensor& key,
                                                    const at::Tensor& value, double dropout, bool is_causal,
                                                    const std::optional<at::Tensor>& mask,
                                                    std::optional<double> scale) {
  const Attention attention{query, key, value, is_causal, mask.value_or(at::Tensor()), scale};
  if (!attention.suits(dropout)) {
    return at::cpu::_scaled_dot_product_flash_attention_for_cpu(query, key, value, dropout, is_causal, mask, scale);
  }
  at::Tensor output = at::empty_like(query);
  if (!Attention::has_rows(output)) output = empty_by_position(query.sizes());
  const at::Tensor log_sum = empty_by_position(query.sizes().slice(0, 3));
  attention.for_each_head([&](int64_t head) { simd::loops->attend(attention.head(head, output, log_sum)); });
  return {output, log_sum};
}

std::tuple<at::Tensor, at::Tensor, at::Tensor> attention_backward_kernel(
    const at::Tensor& gradient, const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
    const at::Tensor& output, const at::Tensor& log_sum, double dropout, bool is_causal,
    const std::optional<at::Tensor>& mask, std::optional<double> scale) {
  const Attention attention{query, key, value, is_causal, mask.value_or(at::Tensor()), scale};
  // Whatever the gradient's strides: LibTorch rounds the scores differently, so it cannot go on from our `log_sum`.
  if (!attention.suits(dropout) || !has_host_floats(gradient) || gradient.sizes() != query.sizes() ||
      !Attention::has_rows(output) || output.sizes() != query.sizes() || !has_host_floats(log_sum) ||
      log_sum.sizes() != query.sizes().slice(0, 3)) {
    return at::cpu::_scaled_dot_product_flash_attention_for_cpu_backward(gradient, query, key, value, output, log_sum,
                                                                         dropout, is_causal, mask, scale);
  }
  const at::Tensor upstream =
      Attention::has_rows(gradient) ? gradient : empty_by_position(query.sizes()).copy_(gradient);
  const at::Tensor for_query = empty_by_position(query.sizes());
  const at::Tensor for_key = empty_by_position(key.sizes());
  const at::Tensor for_value = empty_by_position(value.sizes());
  attention.for_each_head([&](int64_t head) {
    simd::loops->attend_backward(attention.head(head, output, log_sum),
                                 {attention.rows_of(for_query, head), attention.rows_of(for_key, head),
                                  attention.rows_of(for_value, head), attention.rows_of(upstream, head)});
  });
  return {for_query, for_key, for_value};
}

at::Tensor attention_within(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                            const at::Tensor& spans, std::optional<double> scale) {
  // Users turn flash attention off to get a second derivative.
  if (!at::globalContext().userEnabledFlashSDP() || !Attention{query, key, value}.suits(0)) return {};
  const at::Tensor of_each = spans.expand({query.size(0), query.size(2), 2}).contiguous();
  return std::get<0>(at::_scaled_dot_product_flash_attention_for_cpu(query, key, value, 0, false, of_each, scale));
}

}  // namespace

void replace_attention(torch::Library& library) {
  library.impl("_scaled_dot_product_flash_attention_for_cpu", TORCH_FN(attention_kernel));
  library.impl("_scaled_dot_product_flash_attention_for_cpu_backward", TORCH_FN(attention_backward_kernel));
  attend_within_spans = attention_within;
}

}  // namespace lockstep::detail
