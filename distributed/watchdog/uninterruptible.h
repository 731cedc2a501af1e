#pragma once

#include <atomic>
#include <memory>

#include <c10/util/ScopeExit.h>

#include <lockstep/distributed/watchdog/health.h>

namespace lockstep::detail {

/// Guards a back end's calls that nothing can interrupt. If one has not returned some seconds after the job has failed,
/// the process prints the cause and ends.
class Uninterruptible {
 public:
  explicit Uninterruptible(const std::shared_ptr<Health>& health);

  template <class Function>
  auto run(const Function& function) {
    state_->is_inside = true;
    const auto leave = c10::make_scope_exit([this] { state_->is_inside = false; });
    // Until then it goes in even after a failure, since the other ranks may be inside already.
    if (state_->is_too_late) health_->check();
    return function();
  }

 private:
  struct State {
    std::atomic<bool> is_inside, is_too_late;
  };

  std::shared_ptr<Health> health_;
  std::shared_ptr<State> state_ = std::make_shared<State>();
};

}  // namespace lockstep::detail
