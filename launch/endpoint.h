#pragma once

#include <lockstep/core/file.h>
#include <lockstep/core/text.h>
#include <lockstep/launch/options.h>

// The address and port at which node 0's launcher listens for the others.

namespace lockstep::launch {

/// Stands for the job's name in what launchers say to each other.
int job_number(const Options& options);

detail::Descriptor listen_for_nodes(const Options& options);

/// One of the two.
struct Endpoint {
  detail::Descriptor listener;
  detail::Descriptor connection;
};

/// Becomes node 0, if it `may_host` and the endpoint is this machine's and free, or else connects to it. Throws if
/// neither has worked within `patience`.
Endpoint reach_endpoint(const Options& options, Seconds patience, bool may_host);

}  // namespace lockstep::launch
