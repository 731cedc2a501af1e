#pragma once

// Winograd's F(m x m, 3 x 3) computes a square of outputs with (m + 2)^2 multiplications in place of 9 m^2. Inputs,
// filters and outputs are each related to so many planes, between which the convolution is as many matrix products.

#include <cstdint>

#include <lockstep/kernels/avx2/target.h>

namespace lockstep::detail::avx2 {

enum class Tile : uint8_t { OfOutputs, OfFilter, OfInputs };

/// Tiles over consecutive channels-last images. What lies outside an image is 0.
struct Tiling {
  Tile tile;
  int64_t step;  ///< From one tile to the next. It is m, and 2 or 4.
  int64_t height, width;
  int64_t channels;           ///< A multiple of 8.
  int64_t rows, columns;      ///< Of tiles, in an image.
  int64_t top = 0, left = 0;  ///< How far outside the image the first tile starts.
};

/// A matrix for each plane, with a row of channels for each of `count` tiles from `first` on.
struct Planes {
  float* data;
  int64_t stride;
  int64_t first, count;

  [[nodiscard]] float* operator[](int64_t plane) const { return data + plane * stride; }
};

/// The transform of inputs and filters, and of the outputs' gradients.
LOCKSTEP_AVX2 void to_planes(const Tiling& tiling, const float* images, const Planes& planes);

/// Its transpose, for outputs and for the other gradients. Tiles of inputs overlap, so they are added to `images`. The
/// others are written there, plus any `bias` for each channel.
LOCKSTEP_AVX2 void from_planes(const Tiling& tiling, float* images, const Planes& planes, const float* bias = nullptr);

}  // namespace lockstep::detail::avx2
