#pragma once

#include <string>

#include <lockstep/launch/options.h>

namespace lockstep::launch {

/// One start of a job's ranks.
struct Attempt {
  std::string job_id;
  int number = 0;
};

/// A node's place in one attempt.
struct Placement {
  int first_rank = 0;
  int world_size = 1;
  int store_port = 0;
  int node_rank = 0;
  std::string store_address;  ///< Empty if the ranks meet at the endpoint's.
  Attempt attempt;

  [[nodiscard]] const std::string& master_address(const Options& options) const {
    return store_address.empty() ? options.master_address : store_address;
  }
};

}  // namespace lockstep::launch
