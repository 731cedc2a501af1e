#pragma once

#include <optional>

#include <ATen/ops/empty.h>

#include <lockstep/kernels/replacements.h>

namespace lockstep::detail {

inline constexpr at::MemoryFormat kChannelsLast = at::MemoryFormat::ChannelsLast;

/// The windows over a batch of float32 images, unless they are dilated or the arguments are wrong. Each setting has one
/// number for both axes, or two.
inline std::optional<simd::Windows> windows_over(const at::Tensor& images, at::IntArrayRef size, at::IntArrayRef stride,
                                                 at::IntArrayRef padding, at::IntArrayRef dilation) {
  if (!has_host_floats(images) || images.dim() != 4) return std::nullopt;
  for (const at::IntArrayRef setting : {size, stride, padding, dilation}) {
    if (setting.empty() || setting.size() > 2) return std::nullopt;
  }
  const simd::Windows windows{{images.size(2), size.front(), stride.front(), padding.front()},
                              {images.size(3), size.back(), stride.back(), padding.back()},
                              images.size(1)};
  for (const simd::Axis& axis : {windows.vertical, windows.horizontal}) {
    if (axis.window < 1 || axis.stride < 1 || axis.padding < 0 || axis.padding >= axis.window ||
        axis.window > axis.length + 2 * axis.padding) {
      return std::nullopt;
    }
  }
  return dilation.front() == 1 && dilation.back() == 1 ? std::optional(windows) : std::nullopt;
}

inline std::array<int64_t, 4> output_sizes(const simd::Windows& windows, int64_t images, int64_t channels) {
  return {images, channels, windows.vertical.places(), windows.horizontal.places()};
}

inline at::Tensor empty_channels_last(at::IntArrayRef sizes, at::ScalarType type = at::kFloat) {
  return at::empty(sizes, type, kChannelsLast);
}

}  // namespace lockstep::detail
