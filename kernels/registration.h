#pragma once

#include <functional>

#include <torch/library.h>

namespace lockstep::detail {

/// Has `add` put kernels in the place of LibTorch's for the CPU, for as long as the process lives.
inline void register_cpu_kernels(const std::function<void(torch::Library&)>& add) {
  /// LibTorch warns when a kernel is replaced, which here is the intent.
  class Silence final : public c10::WarningHandler {
    void process(const c10::Warning& /*warning*/) override {}
  } silence;
  const c10::WarningUtils::WarningHandlerGuard quiet(&silence);
  // Never destroyed, since that would remove the kernels.
  static auto* const library =
      new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CPU, __FILE__, __LINE__);
  add(*library);
}

}  // namespace lockstep::detail
