#pragma once

#include <sys/types.h>

#include <map>
#include <optional>

#include <lockstep/core/text.h>
#include <lockstep/distributed/startup/launch_info.h>

// What guards a rank where the watchdog cannot: against the loss of its launcher, and before and after its job.

namespace lockstep::detail {

/// From now on, this process ends if the `mpirun` or `torchrun` that started it does. Both leave their ranks running
/// when they are killed. `lockstep launch` and Slurm do not. The end of Intel's `mpirun` counts as SIGTERM.
void end_with_launcher(const LaunchInfo& launch);

/// From now on the kernel wakes this process, which then says so, if it has been stopped for `patience`. Once a job is
/// over no other rank watches this one, yet the launcher waits for it. Nothing in place of `patience` ends that.
void wake_if_frozen(std::optional<Seconds> patience);

/// The ranks that this one's `mpirun` has started on this node, and whose processes are stopped, with the ids of those.
std::multimap<int, pid_t> frozen_neighbours(const LaunchInfo& launch);

}  // namespace lockstep::detail
