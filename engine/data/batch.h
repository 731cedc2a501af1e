#pragma once

#include <ATen/core/Tensor.h>

#include <lockstep/engine/data/upload.h>

namespace lockstep {

/// Inputs and their targets, with a sample in each row. A default-constructed one has no samples.
struct Batch {
  at::Tensor inputs;
  at::Tensor targets;

  [[nodiscard]] int64_t sample_count() const { return inputs.defined() ? inputs.size(0) : 0; }

  /// See `upload`.
  [[nodiscard]] Batch to(at::Device device) const { return {upload(inputs, device), upload(targets, device)}; }

  /// With such a function, a batch type of one's own is uploaded by its DataLoader too.
  template <class Visitor>
  void for_each_tensor(const Visitor& visit) {
    visit(inputs);
    visit(targets);
  }
};

}  // namespace lockstep
