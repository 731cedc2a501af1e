#pragma once

#include <cstdint>
#include <vector>

#include <lockstep/launch/supervisor.h>

// A node is on probation until the job has trained and saved with it. It may lack the data, have another kind of
// processor, or belong to another experiment, and none of that may end the job.

namespace lockstep::launch {

enum class Trust : uint8_t {
  Founder,   ///< It was there at the start, so the job has never been seen to work without it.
  Newcomer,  ///< It joined later.
  Doubted,   ///< It was in an attempt that failed. The job is to go on without it, and then to try it again, singly.
  Proven,
  Forfeited,  ///< It is to be turned away.
};

struct Party {
  Trust trust;
  Fault fault;
};

/// The trust that each node of a failed attempt has left. If none changes, the failure is the job's own.
std::vector<Trust> judge_failure(const std::vector<Party>& parties);

}  // namespace lockstep::launch
