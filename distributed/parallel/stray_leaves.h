#pragma once

#include <ATen/core/Tensor.h>

namespace lockstep::detail {

/// Warns once if a loss depends on a trainable tensor that no DataParallel holds, and that so gets no gradient.
class StrayLeafCheck {
 public:
  /// Walks the graph of the 1st, 2nd, 4th, 8th … loss, so that it costs nothing in the long run.
  void look_at(const at::Tensor& loss);

 private:
  uint64_t losses_ = 0;
  bool has_warned_ = false;
};

}  // namespace lockstep::detail
