#pragma once

#include <csignal>

#include <lockstep/core/environment.h>
#include <lockstep/distributed/startup/launch_info.h>

namespace lockstep::detail {

/// A process that does not handle it ignores it.
inline constexpr int kProgressSignal = SIGURG;

/// A script may lie between a rank and its launcher.
inline constexpr const char* kLauncherVariable = "LOCKSTEP_LAUNCHER";

/// Tells the launcher of an elastic job that the ranks have trained and saved, which ends its new nodes' probation.
inline void report_progress(const LaunchInfo& launch) {
  if (!launch.is_elastic || launch.rank != 0) return;
  if (const std::optional<int> launcher = Environment().integer(kLauncherVariable, 1)) kill(*launcher, kProgressSignal);
}

}  // namespace lockstep::detail
