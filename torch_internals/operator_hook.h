#pragma once

#include <memory>
#include <mutex>

#include <ATen/record_function.h>

namespace lockstep::detail {

/// Calls `Action` before each of LibTorch's operators, on every thread, while it is on. When it is off, as at first,
/// operators cost no more than without it.
///
/// LibTorch allows a global observer to be added only at start-up, and removed only while nothing else runs. So the
/// first call of `installed` belongs at start-up, and the observer then stays and is only switched.
template <void (*Action)()>
class OperatorHook {
 public:
  static OperatorHook& installed() {
    static auto* const hook = new OperatorHook;  // A job may outlive the static objects.
    return *hook;
  }

  /// It is on until each `turn_on` has had its `turn_off`. Any thread may call them, while others compute.
  void turn_on() {
    const std::scoped_lock lock(mutex_);
    if (users_++ == 0) at::reenableCallback(observer_);
  }

  void turn_off() {
    const std::scoped_lock lock(mutex_);
    if (--users_ == 0) at::disableCallback(observer_);
  }

 private:
  OperatorHook() { at::disableCallback(observer_); }

  static std::unique_ptr<at::ObserverContext> observe(const at::RecordFunction& /*call*/) {
    Action();
    return nullptr;
  }

  std::mutex mutex_;
  int users_ = 0;
  at::CallbackHandle observer_ =
      at::addGlobalCallback(at::RecordFunctionCallback(observe).scopes({at::RecordScope::FUNCTION}));
};

}  // namespace lockstep::detail
