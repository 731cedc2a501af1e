#pragma once

#include <csignal>

namespace lockstep::detail {

/// By it the launcher of an elastic job asks the ranks to save and end. A process that does not handle it ignores it.
inline constexpr int kResizeSignal = SIGURG;

}  // namespace lockstep::detail
