#pragma once

#include <ATen/core/Tensor.h>

namespace lockstep::detail {

/// Resizes [height, width, channels] by bilinear interpolation with antialiasing, for which LibTorch takes twice as
/// long. The result is undefined unless that is RGB in uint8, the processor has AVX2, and the build has the kernels.
at::Tensor try_resizing(const at::Tensor& pixels, int64_t height, int64_t width);

}  // namespace lockstep::detail
