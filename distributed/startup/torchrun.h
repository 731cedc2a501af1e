#pragma once

#include <lockstep/distributed/startup/meeting.h>

namespace lockstep::detail {

/// Gives a job under torchrun an id of its own, and counts all its starts. torchrun gives many jobs one id, and counts
/// no restart when a node joins. A collective.
void recall_torchrun_job(LaunchInfo& launch, Meeting& meeting);

}  // namespace lockstep::detail
