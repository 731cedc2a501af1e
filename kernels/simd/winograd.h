#pragma once

// Winograd's F(m x m, 3 x 3) computes a square of outputs with (m + 2)^2 multiplications in place of 9 m^2. Inputs,
// filters and outputs are each related to so many planes, between which the convolution is as many matrix products.

#include <cstdint>

namespace lockstep::detail::simd {

enum class Tile : uint8_t { OfOutputs, OfFilter, OfInputs };

/// Tiles over consecutive channels-last images. What lies outside an image is 0.
struct Tiling {
  Tile tile;
  int64_t step;  ///< From one tile to the next. It is m, and 2 or 4.
  int64_t height, width;
  int64_t channels;           ///< A multiple of the lanes.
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

}  // namespace lockstep::detail::simd
