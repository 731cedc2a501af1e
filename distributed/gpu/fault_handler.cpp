#include <lockstep/distributed/gpu/fault_handler.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>

#include <lockstep/core/error.h>
#include <lockstep/core/stream.h>

namespace lockstep::detail {
namespace {

std::atomic<const GpuFaultHandler*> installed_handler = nullptr;

}  // namespace

GpuFaultHandler::GpuFaultHandler(std::function<c10::Device()> device, std::function<int(const std::string&)> report)
    : device_(std::move(device)), report_(std::move(report)) {
  const GpuFaultHandler* none = nullptr;
  if (installed_handler.compare_exchange_strong(none, this)) usual_ = std::set_terminate(handle);
}

GpuFaultHandler::~GpuFaultHandler() {
  if (usual_ == nullptr) return;
  if (std::get_terminate() == handle) std::set_terminate(usual_);
  installed_handler = nullptr;
}

void GpuFaultHandler::handle() {
  const GpuFaultHandler* const handler = installed_handler;
  if (handler == nullptr) std::abort();
  try {
    static_cast<void>(StreamEvent(handler->device_()).is_reached());
  } catch (...) {
    const int status = handler->report_(message_of());
    static_cast<void>(std::fflush(nullptr));
    std::_Exit(status);
  }
  handler->usual_();
  std::abort();
}

}  // namespace lockstep::detail
