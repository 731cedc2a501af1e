#pragma once

#include <lockstep/core/file.h>
#include <lockstep/launch/supervisor.h>

// Node 0's launcher is the job's *coordinator*, and alone decides who takes part in each attempt and whether there is
// another. The other launchers are *members*. A job of one node is a coordinator without members.

namespace lockstep::launch {

/// Takes either role, and returns the launcher's exit status.
int run_job(const Options& options, Attempt attempt);

/// Without a `listener`, it listens only once it lacks nodes.
int coordinate(const Options& options, detail::Descriptor listener, Attempt attempt);

/// That of a launcher which gets `signal` while it has no ranks.
inline int status_when_stopped_idle(const Options& options, int signal) {
  return options.rules.outlasts_changes ? kExitStopped : kSignalStatusBase + signal;
}

}  // namespace lockstep::launch
