#pragma once

#include <cstdint>

#include <lockstep/kernels/avx2/target.h>

namespace lockstep::detail::avx2 {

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

/// What `copy_patches` may write past its last patch.
inline constexpr int64_t kPatchSlack = 8;

/// Copies what `count` windows from `first` on cover into consecutive patches, with zeroes for padding.
LOCKSTEP_AVX2 void copy_patches(const Windows& windows, const float* images, int64_t first, int64_t count,
                                float* patches);

/// The reverse: adds each element of the patches to the place that it would be copied from.
LOCKSTEP_AVX2 void add_patches(const Windows& windows, float* images, int64_t first, int64_t count,
                               const float* patches);

/// For each window of one image and each channel, the first largest element or the last NaN, and its pixel's number.
LOCKSTEP_AVX2 void find_maxima(const Windows& windows, const float* image, float* maxima, int64_t* pixels);

/// Adds each of `count` consecutive rows to `sums`.
LOCKSTEP_AVX2 void add_rows(const float* rows, int64_t count, int64_t length, float* sums);

}  // namespace lockstep::detail::avx2
