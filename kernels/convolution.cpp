// Channels-last convolution, with the images divided among the threads.

#include <vector>

#include <ATen/Parallel.h>
#include <ATen/ops/convolution_compositeexplicitautograd_dispatch.h>
#include <ATen/ops/zeros.h>

#include <lockstep/kernels/convolution_guard.h>
#include <lockstep/kernels/convolution_ways.h>
#include <lockstep/kernels/image_windows.h>

namespace lockstep::detail {
namespace {

/// How much Winograd's tiles have to save for a convolution to be taken from LibTorch.
double least_speed_of_tiles = 0;

struct Convolution {
  simd::Windows windows;
  int64_t images;
  int64_t filters;
  int64_t threads = at::in_parallel_region() ? 1 : at::get_num_threads();

  static std::optional<Convolution> of(const at::Tensor& input, const at::Tensor& weight, at::IntArrayRef stride,
                                       at::IntArrayRef padding, at::IntArrayRef dilation, bool transposed,
                                       at::IntArrayRef output_padding, int64_t groups) {
    if (transposed || groups != 1 || !has_host_floats(weight) || weight.dim() != 4 ||
        std::ranges::any_of(output_padding, [](int64_t extra) { return extra != 0; })) {
      return std::nullopt;
    }
    const auto windows = windows_over(input, weight.sizes().slice(2), stride, padding, dilation);
    // LibTorch's output is channels-last if either operand is.
    if (!windows || weight.size(1) != input.size(1) || weight.size(0) < simd::kPartColumns ||
        input.size(0) < at::get_num_threads() ||
        (input.suggest_memory_format() != kChannelsLast && weight.suggest_memory_format() != kChannelsLast)) {
      return std::nullopt;
    }
    const Convolution plan{*windows, input.size(0), weight.size(0)};
    if (speed_of_tiles({*windows, plan.images / plan.threads, plan.filters}) < least_speed_of_tiles)
      return std::nullopt;
    return plan;
  }

  [[nodiscard]] std::array<int64_t, 4> sizes() const { return output_sizes(windows, images, filters); }

  /// Calls `work(thread, share, first_input, first_output)`, where the last two count elements.
  template <class Work>
  void for_each_share(const at::Tensor& input, const at::Tensor& weight, const Work& work) const {
    const at::Tensor inputs = input.contiguous(kChannelsLast);
    const at::Tensor weights = weight.contiguous(kChannelsLast);
    at::parallel_for(0, threads, 1, [&](int64_t begin, int64_t end) {
      for (int64_t thread = begin; thread < end; ++thread) {
        const int64_t first = images * thread / threads;
        const int64_t first_input = first * windows.image_elements();
        const ConvolutionShare share{windows, images * (thread + 1) / threads - first, filters,
                                     inputs.const_data_ptr<float>() + first_input, weights.const_data_ptr<float>()};
        work(thread, share, first_input, first * windows.per_image() * filters);
      }
    });
    ++replaced_calls;
  }
};

at::Tensor convolution_kernel(const at::Tensor& input, const at::Tensor& weight, const std::optional<at::Tensor>& bias,
                              at::IntArrayRef stride, at::IntArrayRef padding, at::IntArrayRef dilation,
                              bool transposed, at::IntArrayRef output_padding, int64_t groups) {
  const auto plan = Convolution::of(input, weight, stride, padding, dilation, transposed, output_padding, groups);
  const bool has_bias = bias && bias->defined();
  if (!plan ||
      (has_bias && !(has_host_floats(*bias) && bias->sizes().equals({plan->filters}) && bias->is_contiguous()))) {
    return at::compositeexplicitautograd::convolution(input, weight, bias, stride, padding, dilation, transposed,
                                                      output_padding, groups);
  }
  at::Tensor output = empty_channels_last(plan->sizes());
  plan->for_each_share(
      input, weight,
      [&](int64_t /*thread*/, const ConvolutionShare& share, int64_t /*first_input*/, int64_t first_output) {
        const auto convolve = speed_of_tiles(share) > 1 ? convolve_by_tiles : convolve_by_patches;
        convolve(share, has_bias ? bias->const_data_ptr<float>() : nullptr,
                 output.mutable_data_ptr<float>() + first_output);
      });
  return output;
}

std::tuple<at::Tensor, at::Tensor, at::Tensor> convolution_backward_kernel(
    const at::Tensor& gradient, const at::Tensor& input, const at::Tensor& weight, at::OptionalIntArrayRef bias_sizes,
    at::IntArrayRef stride, at::IntArrayRef padding, at::IntArrayRef dilation, bool transposed,
    at::IntArrayRef output_padding, int64_t groups, std::array<bool, 3> wanted) {
  const auto plan = Convolution::of(input, weight, stride, padding, dilation, transposed, output_padding, groups);
  if (!plan || !has_host_floats(gradient) || !gradient.sizes().equals(plan->sizes())) {
    return safe_convolution_backward(gradient, input, weight, bias_sizes, stride, padding, dilation, transposed,
                                     output_padding, groups, wanted);
  }
  const at::Tensor slopes = gradient.contiguous(kChannelsLast);
  const at::Tensor for_input = wanted[0] ? empty_channels_last(input.sizes()).zero_() : at::Tensor();
  // Each thread has sums of its own.
  std::vector<at::Tensor> for_weight(plan->threads);
  std::vector<at::Tensor> for_bias(plan->threads);
  for (int64_t thread = 0; thread < plan->threads; ++thread) {
    if (wanted[1]) for_weight[thread] = empty_channels_last(weight.sizes()).zero_();
    if (wanted[2]) for_bias[thread] = at::zeros({plan->filters}, at::kFloat);
  }

  const auto start_of = [](const at::Tensor& tensor, int64_t first = 0) {
    return tensor.defined() ? tensor.mutable_data_ptr<float>() + first : nullptr;
  };
  plan->for_each_share(
      input, weight, [&](int64_t thread, const ConvolutionShare& share, int64_t first_input, int64_t first_output) {
        const auto convolve_back = speed_of_tiles(share) > 1 ? convolve_back_by_tiles : convolve_back_by_patches;
        convolve_back(share, slopes.const_data_ptr<float>() + first_output,
                      {start_of(for_input, first_input), start_of(for_weight[thread])});
        if (wanted[2])
          simd::loops->add_rows(slopes.const_data_ptr<float>() + first_output, share.images * share.windows.per_image(),
                                share.filters, start_of(for_bias[thread]));
      });

  for (int64_t thread = 1; thread < plan->threads; ++thread) {
    if (wanted[1]) for_weight.front().add_(for_weight[thread]);
    if (wanted[2]) for_bias.front().add_(for_bias[thread]);
  }
  return {for_input, for_weight.front(), for_bias.front()};
}

}  // namespace

void replace_convolution(torch::Library& library, Products products) {
  // Where LibTorch's products are as fast as ours, only a clear saving in multiplications repays the transforms.
  least_speed_of_tiles = products == Products::Own ? 0 : 2;
  library.impl("convolution", TORCH_FN(convolution_kernel));
  library.impl("convolution_backward", TORCH_FN(convolution_backward_kernel));
}

}  // namespace lockstep::detail
