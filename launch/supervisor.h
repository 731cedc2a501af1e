#pragma once

#include <string>

#include <lockstep/launch/node_meeting.h>
#include <lockstep/launch/options.h>

namespace lockstep::launch {

/// As in a shell, an end by signal N has this status plus N.
inline constexpr int kSignalStatusBase = 128;

struct Attempt {
  std::string job_id;
  int number = 0;
};

struct Ending {
  int status = 0;
  bool is_worth_retrying = false;  ///< Not after a stop that was asked for, or a mistake in the flags.
};

/// Starts this node's ranks, relays their output and the launcher's signals, and returns when nothing of them is left.
Ending supervise(const Options& options, Placement placement, const Attempt& attempt);

}  // namespace lockstep::launch
