#pragma once

#include <memory>

#include <ATen/record_function.h>

#include <lockstep/core/log.h>

#include "simulated_gpu/simulated_gpu.h"

namespace lockstep::testing {

/// From now on, logs how this thread calls attention, and how often the host has waited for a simulated GPU by then.
inline void log_attention_calls() {
  const auto note = [](const at::RecordFunction& call) -> std::unique_ptr<at::ObserverContext> {
    constexpr size_t kMaskAt = 3;
    constexpr size_t kIsCausalAt = 5;
    if (std::string_view(call.name()) != "aten::scaled_dot_product_attention") return nullptr;
    const c10::IValue mask = call.inputs()[kMaskAt];
    const bool is_dense = mask.isTensor() && mask.toTensor().defined();
    const char* otherwise = call.inputs()[kIsCausalAt].toBool() ? "causal" : "plain";
    log::info("Attention is ", is_dense ? "dense" : otherwise, " after ", simulated::host_waits(), " waits");
    return nullptr;
  };
  at::addThreadLocalCallback(at::RecordFunctionCallback(note).needsInputs(true));
  log::info("Watching after ", simulated::host_waits(), " waits");
}

}  // namespace lockstep::testing
