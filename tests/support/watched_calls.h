#pragma once

#include <memory>

#include <ATen/record_function.h>

#include <lockstep/core/log.h>

#include "simulated_gpu/simulated_gpu.h"

namespace lockstep::testing {

/// From now on, logs how this thread calls attention, and how often the host has waited for a simulated GPU by then.
inline void log_attention_calls() {
  const auto note = [](const at::RecordFunction& call) -> std::unique_ptr<at::ObserverContext> {
    const std::string_view name = call.name();
    const auto has_tensor_at = [&](size_t place) {
      return call.inputs()[place].isTensor() && call.inputs()[place].toTensor().defined();
    };
    const auto tell = [&](const char* kind) {
      const at::Tensor key = call.inputs()[1].toTensor();
      log::info("Attention is ", kind, " with ", key.size(-2), " keys in ", key.size(-3), " heads after ",
                simulated::host_waits(), " waits");
    };
    if (name == "aten::scaled_dot_product_attention") {
      constexpr size_t kMaskAt = 3;
      constexpr size_t kIsCausalAt = 5;
      const char* otherwise = call.inputs()[kIsCausalAt].toBool() ? "causal" : "plain";
      tell(has_tensor_at(kMaskAt) ? "dense" : otherwise);
    } else if (name == "aten::_scaled_dot_product_flash_attention_for_cpu") {
      constexpr size_t kSpansAt = 5;
      if (has_tensor_at(kSpansAt) && call.inputs()[kSpansAt].toTensor().scalar_type() == at::kLong) tell("spans");
    }
    return nullptr;
  };
  at::addThreadLocalCallback(at::RecordFunctionCallback(note).needsInputs(true));
  log::info("Watching after ", simulated::host_waits(), " waits");
}

}  // namespace lockstep::testing
