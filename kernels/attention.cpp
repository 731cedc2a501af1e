// Scaled dot-product attention without a mask or dropout, whose small products MKL computes slowly on AMD's processors.

#include <cmath>

#include <ATen/Parallel.h>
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
  std::optional<double> scale;

  static bool has_rows(const at::Tensor& tensor) {
    return has_host_floats(tensor) && tensor.dim() == 4 && tensor.stride(3) == 1;
  }

  /// Beyond so many keys a head no longer fits the cache, and only LibTorch tiles them.
  [[nodiscard]] bool suits(double dropout, const std::optional<at::Tensor>& mask) const {
    constexpr int64_t kMostKeys = 1024;
    return dropout == 0 && !(mask && mask->defined()) && has_rows(query) && has_rows(key) && has_rows(value) &&
           key.sizes() == value.sizes() && query.sizes().slice(0, 2) == key.sizes().slice(0, 2) &&
           query.size(3) == key.size(3) && key.size(2) <= kMostKeys && head_count() >= at::get_num_threads();
  }

  [[nodiscard]] int64_t head_count() const { return query.size(0) * query.size(1); }

  static simd::Rows rows_of(const at::Tensor& tensor, int64_t head) {
    const int64_t start = head / tensor.size(1) * tensor.stride(0) + head % tensor.size(1) * tensor.stride(1);
    return {const_cast<float*>(tensor.const_data_ptr<float>()) + start, tensor.stride(2)};
  }

  [[nodiscard]] simd::Head head(int64_t number, const at::Tensor& output, const at::Tensor& log_sum) const {
    return {query.size(2),
            key.size(2),
            query.size(3),
            static_cast<float>(scale.value_or(1 / std::sqrt(query.size(3)))),
            is_causal,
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
  const Attention attention{query, key, value, is_causal, scale};
  const at::Tensor output = attention.suits(dropout, mask) ? at::empty_like(query) : at::Tensor();
  if (!Attention::has_rows(output)) {
    return at::cpu::_scaled_dot_product_flash_attention_for_cpu(query, key, value, dropout, is_causal, mask, scale);
  }
  const at::Tensor log_sum = empty_by_position(query.sizes().slice(0, 3));
  attention.for_each_head([&](int64_t head) { simd::loops->attend(attention.head(head, output, log_sum)); });
  return {output, log_sum};
}

std::tuple<at::Tensor, at::Tensor, at::Tensor> attention_backward_kernel(
    const at::Tensor& gradient, const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
    const at::Tensor& output, const at::Tensor& log_sum, double dropout, bool is_causal,
    const std::optional<at::Tensor>& mask, std::optional<double> scale) {
  const Attention attention{query, key, value, is_causal, scale};
  // Whatever the gradient's strides: LibTorch rounds the scores differently, so it cannot go on from our `log_sum`.
  if (!attention.suits(dropout, mask) || !has_host_floats(gradient) || gradient.sizes() != query.sizes() ||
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
                                 {Attention::rows_of(for_query, head), Attention::rows_of(for_key, head),
                                  Attention::rows_of(for_value, head), Attention::rows_of(upstream, head)});
  });
  return {for_query, for_key, for_value};
}

}  // namespace

void replace_attention(torch::Library& library) {
  library.impl("_scaled_dot_product_flash_attention_for_cpu", TORCH_FN(attention_kernel));
  library.impl("_scaled_dot_product_flash_attention_for_cpu_backward", TORCH_FN(attention_backward_kernel));
}

}  // namespace lockstep::detail
