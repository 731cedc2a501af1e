#pragma once

#include <lockstep/core/file.h>

namespace lockstep::launch {

/// This node's place in one attempt at a job.
struct Placement {
  int first_rank = 0;
  int world_size = 1;
  int store_port = 0;
  int node_rank = 0;

  /// On node 0, keeps other programs from taking the port before rank 0 listens on it.
  detail::Descriptor reservation;
};

}  // namespace lockstep::launch
