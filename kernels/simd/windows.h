#pragma once

#include <cstdint>

namespace lockstep::detail::simd {

/// How a window slides along the height or the width of an image.
struct Axis {
  int64_t length;
  int64_t window;
  int64_t stride;
  int64_t padding;

  [[nodiscard]] int64_t places() const { return (length + 2 * padding - window) / stride + 1; }
};

/// Windows over consecutive channels-last images. Those of all the images are numbered in the order of the outputs.
struct Windows {
  Axis vertical;
  Axis horizontal;
  int64_t channels;

  [[nodiscard]] int64_t per_image() const { return vertical.places() * horizontal.places(); }
  [[nodiscard]] int64_t image_elements() const { return vertical.length * horizontal.length * channels; }
  [[nodiscard]] int64_t patch_elements() const { return vertical.window * horizontal.window * channels; }
};

}  // namespace lockstep::detail::simd
