#pragma once

#include <ATen/core/Tensor.h>

namespace lockstep {

/// Inputs and their targets, with a sample in each row. A default-constructed one has no samples.
struct Batch {
  at::Tensor inputs;
  at::Tensor targets;

  [[nodiscard]] int64_t sample_count() const { return inputs.defined() ? inputs.size(0) : 0; }

  [[nodiscard]] Batch to(at::Device device) const {
    const auto move = [&](const at::Tensor& tensor) { return tensor.defined() ? tensor.to(device) : tensor; };
    return {move(inputs), move(targets)};
  }
};

}  // namespace lockstep
