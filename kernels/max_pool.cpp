// Max pooling of channels-last images, in one pass each way.

#include <ATen/Parallel.h>
#include <ATen/ops/max_pool2d_with_indices_backward_cpu_dispatch.h>
#include <ATen/ops/max_pool2d_with_indices_cpu_dispatch.h>

#include <lockstep/kernels/image_windows.h>

namespace lockstep::detail {
namespace {

std::optional<simd::Windows> pooling_windows(const at::Tensor& input, at::IntArrayRef size, at::IntArrayRef stride,
                                             at::IntArrayRef padding, at::IntArrayRef dilation, bool rounds_up) {
  const auto windows = windows_over(input, size, stride.empty() ? size : stride, padding, dilation);
  const bool suits = windows && !rounds_up && input.size(1) >= 8 && input.size(0) >= at::get_num_threads() &&
                     input.suggest_memory_format() == kChannelsLast && input.is_contiguous(kChannelsLast) &&
                     windows->image_elements() <= INT32_MAX && 2 * padding.front() <= size.front() &&
                     2 * padding.back() <= size.back();
  return suits ? windows : std::nullopt;
}

std::tuple<at::Tensor, at::Tensor> max_pool_kernel(const at::Tensor& input, at::IntArrayRef size,
                                                   at::IntArrayRef stride, at::IntArrayRef padding,
                                                   at::IntArrayRef dilation, bool rounds_up) {
  const auto windows = pooling_windows(input, size, stride, padding, dilation, rounds_up);
  if (!windows) return at::cpu::max_pool2d_with_indices(input, size, stride, padding, dilation, rounds_up);
  const at::Tensor maxima = empty_channels_last(output_sizes(*windows, input.size(0), input.size(1)));
  const at::Tensor pixels = empty_channels_last(maxima.sizes(), at::kLong);
  const int64_t outputs = maxima.numel() / input.size(0);
  at::parallel_for(0, input.size(0), items_for_a_thread(windows->image_elements()), [&](int64_t begin, int64_t end) {
    for (int64_t image = begin; image < end; ++image) {
      simd::loops->find_maxima(*windows, input.const_data_ptr<float>() + image * windows->image_elements(),
                               maxima.mutable_data_ptr<float>() + image * outputs,
                               pixels.mutable_data_ptr<int64_t>() + image * outputs);
    }
  });
  ++replaced_calls;
  return {maxima, pixels};
}

/// Each image is cleared just before it is added to, while it is cached.
void send_to_maxima(const simd::Windows& windows, const at::Tensor& gradient, int64_t image, const int64_t* pixels,
                    float* results) {
  std::fill_n(results, windows.image_elements(), 0.0F);
  const int64_t channels = windows.channels;
  const auto pixel_count = static_cast<uint64_t>(windows.image_elements() / channels);
  const int64_t channel_stride = gradient.stride(1);
  const float* const start = gradient.const_data_ptr<float>() + image * gradient.stride(0);
  for (int64_t y = 0; y < gradient.size(2); ++y) {
    for (int64_t x = 0; x < gradient.size(3); ++x, pixels += channels) {
      const float* const source = start + y * gradient.stride(2) + x * gradient.stride(3);
      for (int64_t channel = 0; channel < channels; ++channel) {
        if (static_cast<uint64_t>(pixels[channel]) >= pixel_count) continue;
        results[pixels[channel] * channels + channel] += source[channel * channel_stride];
      }
    }
  }
}

at::Tensor max_pool_backward_kernel(const at::Tensor& gradient, const at::Tensor& input, at::IntArrayRef size,
                                    at::IntArrayRef stride, at::IntArrayRef padding, at::IntArrayRef dilation,
                                    bool rounds_up, const at::Tensor& pixels) {
  const auto windows = pooling_windows(input, size, stride, padding, dilation, rounds_up);
  if (!windows || !has_host_floats(gradient) ||
      !gradient.sizes().equals(output_sizes(*windows, input.size(0), input.size(1))) ||
      pixels.sizes() != gradient.sizes() || pixels.scalar_type() != at::kLong || !pixels.is_contiguous(kChannelsLast)) {
    return at::cpu::max_pool2d_with_indices_backward(gradient, input, size, stride, padding, dilation, rounds_up,
                                                     pixels);
  }
  at::Tensor result = empty_channels_last(input.sizes());
  const int64_t outputs = gradient.numel() / input.size(0);
  at::parallel_for(0, input.size(0), items_for_a_thread(windows->image_elements()), [&](int64_t begin, int64_t end) {
    for (int64_t image = begin; image < end; ++image) {
      send_to_maxima(*windows, gradient, image, pixels.const_data_ptr<int64_t>() + image * outputs,
                     result.mutable_data_ptr<float>() + image * windows->image_elements());
    }
  });
  ++replaced_calls;
  return result;
}

}  // namespace

void replace_max_pool(torch::Library& library) {
  library.impl("max_pool2d_with_indices", TORCH_FN(max_pool_kernel));
  library.impl("max_pool2d_with_indices_backward", TORCH_FN(max_pool_backward_kernel));
}

}  // namespace lockstep::detail
