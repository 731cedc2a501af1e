#pragma once

#include <ATen/core/Tensor.h>

// The commonest transforms, for which LibTorch's kernels take twice as long and first copy any crop. Each takes
// [height, width, channels], and returns an undefined tensor unless that is RGB in uint8, the processor has AVX2,
// and the build has LOCKSTEP_WITH_KERNELS.

namespace lockstep::detail {

/// By bilinear interpolation with antialiasing.
at::Tensor try_resizing(const at::Tensor& pixels, int64_t height, int64_t width);

at::Tensor try_mirroring(const at::Tensor& pixels);

}  // namespace lockstep::detail
