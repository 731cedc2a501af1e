#pragma once

#include <lockstep/core/file.h>
#include <lockstep/distributed/watchdog/channel.h>
#include <lockstep/launch/options.h>

// The address and port at which node 0's launcher listens for the others.

namespace lockstep::launch {

detail::Descriptor listen_for_nodes(const Options& options);

/// Either a listener, or a channel to a job that has admitted this launcher.
struct Endpoint {
  detail::Descriptor listener;
  detail::Channel channel;
  std::string job;  ///< Its description.
};

/// Becomes node 0, if it `may_host` and the endpoint is this machine's and free, or else connects to it. Throws if
/// neither has worked within the join timeout, and Refused if another job is there.
Endpoint reach_endpoint(const Options& options, bool may_host);

}  // namespace lockstep::launch
