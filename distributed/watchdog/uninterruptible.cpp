#include <lockstep/distributed/watchdog/uninterruptible.h>

#include <cstdlib>
#include <thread>

#include <lockstep/core/exit_status.h>
#include <lockstep/core/log.h>

namespace lockstep::detail {

Uninterruptible::Uninterruptible(const std::shared_ptr<Health>& health) : health_(health) {
  health->on_failure([weak = std::weak_ptr(health), state = state_] {
    std::thread([weak, state] {
      // Longer than `lockstep::run` waits, which knows the right exit status.
      std::this_thread::sleep_for(Seconds(7));
      state->is_too_late = true;
      const std::shared_ptr<Health> alive = state->is_inside ? weak.lock() : nullptr;
      if (!alive) return;
      log::error(alive->failure().value_or(Failure()).message,
                 "\nThis process ends, since the back end's call cannot be interrupted");
      std::_Exit(kExitFailure);
    }).detach();
  });
}

}  // namespace lockstep::detail
