#include <lockstep/distributed/collectives/core_sharing.h>

#include <chrono>

#include <ATen/record_function.h>

#include <lockstep/distributed/backends/yield.h>

namespace lockstep::detail {
namespace {

thread_local bool shares_its_core = false;

std::unique_ptr<at::ObserverContext> offer_core(const at::RecordFunction& /*call*/) {
  constexpr std::chrono::microseconds kLeastInterval{100};
  thread_local std::chrono::steady_clock::time_point latest;
  if (shares_its_core && std::chrono::steady_clock::now() - latest > kLeastInterval) {
    yield_own_core();
    latest = std::chrono::steady_clock::now();
  }
  return nullptr;
}

}  // namespace

// An observer of the thread's own would not do, since autograd resets those at each node.
CoreSharing::CoreSharing()
    : observer_(at::addGlobalCallback(at::RecordFunctionCallback(offer_core).scopes({at::RecordScope::FUNCTION}))) {
  shares_its_core = true;
}

CoreSharing::~CoreSharing() {
  at::removeCallback(observer_);
}

}  // namespace lockstep::detail
