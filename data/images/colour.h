#pragma once

#include <array>
#include <cstdint>
#include <span>

#include <ATen/core/Tensor.h>

namespace lockstep::detail {

/// A copy of an RGB image in uint8, whose colours change as under torchvision's `adjust_` functions.
class Colours {
 public:
  explicit Colours(const at::Tensor& image);

  void scale_brightness(float factor);
  void scale_contrast(float factor);
  void scale_saturation(float factor);
  void turn_hue(float turns);

  [[nodiscard]] at::Tensor image() const { return tensor_.permute({2, 0, 1}); }

 private:
  using Pixel = std::array<uint8_t, 3>;

  void scale_from(float centre, float factor);

  at::Tensor tensor_;
  std::span<Pixel> pixels_;
};

}  // namespace lockstep::detail
