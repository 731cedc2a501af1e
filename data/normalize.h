#pragma once

#include <vector>

#include <ATen/core/Tensor.h>

namespace lockstep {

/// Turns a batch of images [N, C, H, W] into float32: integers are divided by their largest value, and then each
/// channel has its mean taken away and is divided by its deviation. Give it to a loader as `on_device`, so that images
/// stay in uint8 until then.
class Normalize {
 public:
  /// One number for each channel. The defaults are ImageNet's.
  Normalize() : Normalize({0.485, 0.456, 0.406}, {0.229, 0.224, 0.225}) {}
  Normalize(std::vector<double> mean, std::vector<double> deviation);

  at::Tensor operator()(const at::Tensor& images) const;

 private:
  std::vector<double> mean_;
  std::vector<double> deviation_;
};

}  // namespace lockstep
