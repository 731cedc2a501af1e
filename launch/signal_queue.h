#pragma once

#include <csignal>

#include <lockstep/core/file.h>

namespace lockstep::launch {

/// As in a shell, an end by signal N has this status plus N.
inline constexpr int kSignalStatusBase = 128;

/// While it lives, the signals that the launcher acts on arrive through a descriptor.
class SignalQueue {
 public:
  SignalQueue();
  SignalQueue(const SignalQueue&) = delete;
  SignalQueue& operator=(const SignalQueue&) = delete;
  ~SignalQueue() { sigprocmask(SIG_SETMASK, &previous_, nullptr); }

  [[nodiscard]] int descriptor() const { return queue_.get(); }

  /// The next signal, or 0.
  [[nodiscard]] int take() const;

  /// For a launcher that has no ranks. The next signal that would have stopped them, or 0.
  [[nodiscard]] int take_stop() const;

 private:
  sigset_t previous_{};
  detail::Descriptor queue_;
};

}  // namespace lockstep::launch
