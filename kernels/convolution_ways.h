#pragma once

#include <lockstep/kernels/simd/loops.h>

namespace lockstep::detail {

/// One thread's whole images of a convolution. All memory is channels-last.
struct ConvolutionShare {
  simd::Windows windows;
  int64_t images;
  int64_t filters;
  const float* inputs;
  const float* weight;
};

/// Each is null if it is not wanted, and otherwise zeroed.
struct ConvolutionGradients {
  float* inputs;
  float* weight;
};

/// As matrix products with the patches under the filter, of a cache's worth of pixels at a time.
void convolve_by_patches(const ConvolutionShare& share, const float* bias, float* outputs);
void convolve_back_by_patches(const ConvolutionShare& share, const float* slopes,
                              const ConvolutionGradients& gradients);

/// How many times fewer multiplications Winograd's tiles take, or 0 if they do not fit the filters.
[[nodiscard]] double speed_of_tiles(const ConvolutionShare& share);
void convolve_by_tiles(const ConvolutionShare& share, const float* bias, float* outputs);
void convolve_back_by_tiles(const ConvolutionShare& share, const float* slopes, const ConvolutionGradients& gradients);

}  // namespace lockstep::detail
