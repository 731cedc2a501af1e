#pragma once

#include <cstdint>
#include <string>

#include <lockstep/launch/options.h>
#include <lockstep/launch/other_nodes.h>
#include <lockstep/launch/placement.h>

namespace lockstep::launch {

/// As in a shell, an end by signal N has this status plus N.
inline constexpr int kSignalStatusBase = 128;

struct Attempt {
  std::string job_id;
  int number = 0;
};

/// What a node's own ranks did, from the least telling to the most. A rank that ends because of another does nothing.
enum class Fault : uint8_t { None, Froze, Threw, Crashed };

struct Ending {
  int status = 0;
  bool was_asked_to_stop = false;
  bool is_final = false;  ///< Whether a mistake in the command, on any node, would end another attempt too.
  Fault fault = Fault::None;
  bool has_progressed = false;  ///< Whether rank 0 of an elastic job has said that the ranks trained and saved.
};

/// Starts this node's ranks, relays their output and the launcher's signals, and returns when nothing of them is left.
Ending supervise(const Options& options, const Placement& placement, OtherNodes& others, const Attempt& attempt);

}  // namespace lockstep::launch
