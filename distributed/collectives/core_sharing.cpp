#include <lockstep/distributed/collectives/core_sharing.h>

#include <chrono>

#include <lockstep/distributed/backends/yield.h>
#include <lockstep/torch_internals/operator_hook.h>

namespace lockstep::detail {
namespace {

thread_local bool shares_its_core = false;

void offer_core() {
  constexpr std::chrono::microseconds kLeastInterval{100};
  thread_local std::chrono::steady_clock::time_point latest;
  if (shares_its_core && std::chrono::steady_clock::now() - latest > kLeastInterval) {
    yield_own_core();
    latest = std::chrono::steady_clock::now();
  }
}

// An observer of the thread's own would not do, since autograd resets those at each node.
using CoreOffers = OperatorHook<offer_core>;

}  // namespace

void CoreSharing::prepare() {
  CoreOffers::installed();
}

CoreSharing::CoreSharing() {
  shares_its_core = true;
  CoreOffers::installed().turn_on();
}

CoreSharing::~CoreSharing() {
  CoreOffers::installed().turn_off();
}

}  // namespace lockstep::detail
