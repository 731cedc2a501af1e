#pragma once

#include <cstdint>
#include <variant>

namespace lockstep::detail {

struct SgdStep {
  double lr, momentum, dampening, weight_decay;
  bool nesterov;
  bool starts_momentum;
};

struct AdamStep {
  double lr, beta1, beta2, eps, weight_decay;
  bool decouples_decay;  ///< As AdamW does.
  int64_t number;        ///< From 1.
};

/// One parameter's update by a rule that has kernels of its own. Other rules need no entry here.
using FusedStep = std::variant<SgdStep, AdamStep>;

inline bool keeps_state(const FusedStep& step) {
  const auto* const sgd = std::get_if<SgdStep>(&step);
  return sgd == nullptr || sgd->momentum != 0;
}

}  // namespace lockstep::detail
