#pragma once

#include <exception>
#include <functional>
#include <string>

#include <c10/core/Device.h>

namespace lockstep::detail {

/// After a fault on the GPU, such as a failed assertion, every CUDA call fails, and LibTorch's destructors throw. While
/// this lives, the `std::terminate` that follows reports the fault instead of aborting. Other causes end as before.
class GpuFaultHandler {
 public:
  /// `report` is given the fault's message, on any thread, and returns the process's exit status.
  GpuFaultHandler(std::function<c10::Device()> device, std::function<int(const std::string&)> report);
  GpuFaultHandler(const GpuFaultHandler&) = delete;
  GpuFaultHandler& operator=(const GpuFaultHandler&) = delete;
  ~GpuFaultHandler();

 private:
  [[noreturn]] static void handle();

  std::function<c10::Device()> device_;
  std::function<int(const std::string&)> report_;
  std::terminate_handler usual_ = nullptr;  ///< Null unless this is the process's first.
};

}  // namespace lockstep::detail
