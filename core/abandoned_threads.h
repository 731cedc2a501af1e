#pragma once

#include <atomic>

namespace lockstep::detail {

/// Set when a stuck thread is left running so that a failing job can end. `lockstep::run` then ends the process
/// itself, since static destructors would pull LibTorch from under that thread.
inline std::atomic<bool> has_abandoned_threads = false;

}  // namespace lockstep::detail
