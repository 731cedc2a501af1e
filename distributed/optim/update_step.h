#pragma once

#include <cstdint>
#include <variant>

namespace lockstep::detail {

struct SgdStep {
  double lr, momentum, dampening, weight_decay;
  bool nesterov;
  bool starts_momentum;
};

struct AdamWStep {
  double lr, beta1, beta2, eps, weight_decay;
  int64_t number;  ///< From 1.
};

/// The rule of one parameter's update, for the host's kernels or for ATen's.
using UpdateStep = std::variant<SgdStep, AdamWStep>;

}  // namespace lockstep::detail
