// LibTorch has these as kernels only for CUDA. Its own batch norm on the CPU sums channels-last rows in float32, which
// loses the mean of many values far from 0.

#include <lockstep/kernels/batch_norm_passes.h>

#include <ATen/Parallel.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/var_mean.h>

#include <lockstep/kernels/replacements.h>
#include <lockstep/torch_internals/deferred_tensor.h>

namespace lockstep::detail {
namespace {

std::vector<int64_t> all_but_channels(const at::Tensor& input) {
  std::vector<int64_t> axes{0};
  for (int64_t axis = 2; axis < input.dim(); ++axis) axes.push_back(axis);
  return axes;
}

/// A value for each channel, shaped to broadcast against `input`.
at::Tensor per_channel(const at::Tensor& values, const at::Tensor& input) {
  std::vector<int64_t> shape(input.dim(), 1);
  shape[1] = input.size(1);
  return values.reshape(shape);
}

/// The gradient may have any layout.
bool suits_channel_loops(const at::Tensor& gradient, const at::Tensor& input) {
  return simd::loops != nullptr && has_plain_floats(input) && input.movedim(1, -1).is_contiguous() &&
         has_plain_floats(gradient);
}

/// A contiguous matrix with a column for each channel.
at::Tensor channel_rows(const at::Tensor& tensor) {
  await_arrival(tensor);
  return with_memory(tensor).movedim(1, -1).contiguous().view({-1, tensor.size(1)});
}

/// [2, C] of float64: each column's sums of `factors`, and of `factors * (values - centres)`.
at::Tensor sum_centred_products(const at::Tensor& factors, const at::Tensor& values, const at::Tensor& centres) {
  constexpr int64_t kPartRows = 256;
  const int64_t rows = values.size(0);
  const int64_t channels = values.size(1);
  const at::Tensor parts = values.new_zeros({(rows + kPartRows - 1) / kPartRows, 2, channels}, at::kDouble);
  double* const sums = parts.mutable_data_ptr<double>();
  at::parallel_for(0, parts.size(0), items_for_a_thread(kPartRows * channels), [&](int64_t begin, int64_t end) {
    for (int64_t part = begin; part < end; ++part) {
      const int64_t first = part * kPartRows;
      simd::loops->add_centred_products(
          factors.const_data_ptr<float>() + first * channels, values.const_data_ptr<float>() + first * channels,
          centres.const_data_ptr<float>(), std::min(kPartRows, rows - first), channels, sums + part * 2 * channels);
    }
  });
  ++replaced_calls;
  return parts.sum(0);
}

}  // namespace

at::Tensor channel_moments(const at::Tensor& input) {
  if (!suits_channel_loops(input, input)) {
    const auto [variance, mean] = at::var_mean(input, all_but_channels(input), /*correction=*/at::Scalar(0));
    return at::stack({mean, variance}).to(at::kDouble);
  }
  // For any c, the variance is the mean of x (x - c), less mean (mean - c). One of the values as c keeps both small.
  const at::Tensor rows = channel_rows(input);
  at::Tensor sums = sum_centred_products(rows, rows, rows[0]);
  const int64_t count = rows.size(0);
  const at::Tensor centred_sum = sums[0].sub(rows[0], /*alpha=*/count);
  sums[1].addcmul_(sums[0], centred_sum, /*value=*/-1.0 / static_cast<double>(count));
  return sums.div_(count);
}

at::Tensor channel_gradient_sums(const at::Tensor& gradient, const at::Tensor& input, const at::Tensor& mean) {
  if (suits_channel_loops(gradient, input)) {
    return sum_centred_products(channel_rows(gradient), channel_rows(input), mean.contiguous()).to(at::kFloat);
  }
  const std::vector<int64_t> axes = all_but_channels(input);
  return at::stack({gradient.sum(axes), input.sub(per_channel(mean, input)).mul_(gradient).sum(axes)});
}

at::Tensor batch_norm_input_gradient(const at::Tensor& gradient, const at::Tensor& input, const at::Tensor& mean,
                                     const at::Tensor& slope, const at::Tensor& offset, const at::Tensor& scale) {
  if (!suits_channel_loops(gradient, input)) {
    return input.sub(per_channel(mean, input))
        .mul_(per_channel(slope.neg(), input))
        .add_(gradient)
        .sub_(per_channel(offset, input))
        .mul_(per_channel(scale, input));
  }
  const at::Tensor gradients = channel_rows(gradient);
  const at::Tensor inputs = channel_rows(input);
  const at::Tensor terms = at::stack({mean, slope, offset, scale});
  at::Tensor result = input.new_empty_strided(input.sizes(), input.strides());
  float* const results = result.mutable_data_ptr<float>();
  const int64_t channels = inputs.size(1);
  at::parallel_for(0, inputs.size(0), items_for_a_thread(channels), [&](int64_t begin, int64_t end) {
    simd::loops->batch_norm_backward(gradients.const_data_ptr<float>() + begin * channels,
                                     inputs.const_data_ptr<float>() + begin * channels, terms.const_data_ptr<float>(),
                                     end - begin, channels, results + begin * channels);
  });
  ++replaced_calls;
  return result;
}

}  // namespace lockstep::detail
