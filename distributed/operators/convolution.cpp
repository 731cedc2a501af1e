// Channels-last convolution as matrix products with the patches under the filter, of a cache's worth of pixels at a
// time.

#include <vector>

#include <ATen/Parallel.h>
#include <ATen/ops/convolution_backward_compositeexplicitautograd_dispatch.h>
#include <ATen/ops/convolution_compositeexplicitautograd_dispatch.h>
#include <ATen/ops/zeros.h>

#include <lockstep/distributed/operators/avx2/product.h>
#include <lockstep/distributed/operators/image_windows.h>

namespace lockstep::detail {
namespace {

struct Convolution {
  avx2::Windows windows;
  int64_t images;
  int64_t filters;
  int64_t patch = windows.patch_elements();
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
    if (!windows || weight.size(1) != input.size(1) || weight.size(0) < avx2::kPanelColumns ||
        input.size(0) < at::get_num_threads() ||
        (input.suggest_memory_format() != kChannelsLast && weight.suggest_memory_format() != kChannelsLast)) {
      return std::nullopt;
    }
    return Convolution{*windows, input.size(0), weight.size(0)};
  }

  [[nodiscard]] std::array<int64_t, 4> sizes() const { return output_sizes(windows, images, filters); }

  /// Calls `work(thread, first, count, patches)` for runs of output pixels. All those of an image go to one thread.
  template <class Work>
  void for_each_run(const Work& work) const {
    constexpr int64_t kCachedElements = 48 << 10;
    const int64_t run = std::max<int64_t>(192, kCachedElements / (patch + filters) / 6 * 6);
    at::parallel_for(0, threads, 1, [&](int64_t begin, int64_t end) {
      const at::Tensor patches = at::empty({run * patch + avx2::kPatchSlack}, at::kFloat);
      for (int64_t thread = begin; thread < end; ++thread) {
        const int64_t last = images * (thread + 1) / threads * windows.per_image();
        for (int64_t first = images * thread / threads * windows.per_image(); first < last; first += run) {
          work(thread, first, std::min(run, last - first), patches.mutable_data_ptr<float>());
        }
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
  const at::Tensor images = input.contiguous(kChannelsLast);
  const at::Tensor filters = weight.contiguous(kChannelsLast);
  at::Tensor output = empty_channels_last(plan->sizes());
  plan->for_each_run([&](int64_t /*thread*/, int64_t first, int64_t count, float* patches) {
    avx2::copy_patches(plan->windows, images.const_data_ptr<float>(), first, count, patches);
    avx2::multiply({count,
                    plan->filters,
                    plan->patch,
                    {patches, plan->patch},
                    {filters.const_data_ptr<float>(), 1, plan->patch},
                    output.mutable_data_ptr<float>() + first * plan->filters,
                    plan->filters,
                    has_bias ? bias->const_data_ptr<float>() : nullptr});
  });
  return output;
}

std::tuple<at::Tensor, at::Tensor, at::Tensor> convolution_backward_kernel(
    const at::Tensor& gradient, const at::Tensor& input, const at::Tensor& weight, at::OptionalIntArrayRef bias_sizes,
    at::IntArrayRef stride, at::IntArrayRef padding, at::IntArrayRef dilation, bool transposed,
    at::IntArrayRef output_padding, int64_t groups, std::array<bool, 3> wanted) {
  const auto plan = Convolution::of(input, weight, stride, padding, dilation, transposed, output_padding, groups);
  if (!plan || !has_host_floats(gradient) || !gradient.sizes().equals(plan->sizes())) {
    return at::compositeexplicitautograd::convolution_backward(gradient, input, weight, bias_sizes, stride, padding,
                                                               dilation, transposed, output_padding, groups, wanted);
  }
  const at::Tensor images = input.contiguous(kChannelsLast);
  const at::Tensor filters = weight.contiguous(kChannelsLast);
  const at::Tensor slopes = gradient.contiguous(kChannelsLast);
  const at::Tensor for_input = wanted[0] ? empty_channels_last(input.sizes()).zero_() : at::Tensor();
  // Each thread has sums of its own.
  std::vector<at::Tensor> for_weight(plan->threads);
  std::vector<at::Tensor> for_bias(plan->threads);
  for (int64_t thread = 0; thread < plan->threads; ++thread) {
    if (wanted[1]) for_weight[thread] = empty_channels_last(weight.sizes()).zero_();
    if (wanted[2]) for_bias[thread] = at::zeros({plan->filters}, at::kFloat);
  }

  plan->for_each_run([&](int64_t thread, int64_t first, int64_t count, float* patches) {
    const avx2::Matrix rows{slopes.const_data_ptr<float>() + first * plan->filters, plan->filters};
    if (wanted[0]) {
      avx2::multiply({count,
                      plan->patch,
                      plan->filters,
                      rows,
                      {filters.const_data_ptr<float>(), plan->patch},
                      patches,
                      plan->patch});
      avx2::add_patches(plan->windows, for_input.mutable_data_ptr<float>(), first, count, patches);
    }
    if (wanted[1]) {
      avx2::copy_patches(plan->windows, images.const_data_ptr<float>(), first, count, patches);
      avx2::multiply(avx2::Product{plan->filters,
                                   plan->patch,
                                   count,
                                   rows.transposed(),
                                   {patches, plan->patch},
                                   for_weight[thread].mutable_data_ptr<float>(),
                                   plan->patch}
                         .accumulating());
    }
    if (wanted[2]) avx2::add_rows(rows.data, count, plan->filters, for_bias[thread].mutable_data_ptr<float>());
  });

  for (int64_t thread = 1; thread < plan->threads; ++thread) {
    if (wanted[1]) for_weight.front().add_(for_weight[thread]);
    if (wanted[2]) for_bias.front().add_(for_bias[thread]);
  }
  return {for_input, for_weight.front(), for_bias.front()};
}

}  // namespace

void replace_convolution(torch::Library& library) {
  library.impl("convolution", TORCH_FN(convolution_kernel));
  library.impl("convolution_backward", TORCH_FN(convolution_backward_kernel));
}

}  // namespace lockstep::detail
