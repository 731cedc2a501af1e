#pragma once

#include <string>

#include <lockstep/core/file.h>
#include <lockstep/launch/options.h>

namespace lockstep::launch {

/// This node's place in one attempt at a job.
struct Placement {
  int first_rank = 0;
  int world_size = 1;
  int store_port = 0;
  int node_rank = 0;
  std::string store_address;  ///< Empty if the ranks meet at the endpoint's.

  /// On node 0, keeps other programs from taking the port before rank 0 listens on it.
  detail::Descriptor reservation;

  [[nodiscard]] const std::string& master_address(const Options& options) const {
    return store_address.empty() ? options.master_address : store_address;
  }
};

}  // namespace lockstep::launch
