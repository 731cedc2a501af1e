#pragma once

#include <c10/core/AutogradState.h>

namespace lockstep::detail {

/// While it lives, a backward pass that this thread starts also runs on it. Autograd would otherwise hand a GPU's part
/// to a thread of its own, which sees none of our thread-locals. So each scope that sets one which backward may read
/// has this as a member.
class BackwardOnThisThread {
 public:
  BackwardOnThisThread() { state().set_multithreading_enabled(false); }
  BackwardOnThisThread(const BackwardOnThisThread&) = delete;
  BackwardOnThisThread& operator=(const BackwardOnThisThread&) = delete;
  ~BackwardOnThisThread() { state().set_multithreading_enabled(was_enabled_); }

 private:
  static c10::AutogradState& state() { return c10::AutogradState::get_tls_state(); }

  bool was_enabled_ = state().get_multithreading_enabled();
};

}  // namespace lockstep::detail
