#pragma once

#include <lockstep/core/file.h>
#include <lockstep/core/text.h>
#include <lockstep/distributed/watchdog/channel.h>
#include <lockstep/launch/options.h>
#include <lockstep/launch/placement.h>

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
/// neither has worked within `patience`, and Refused if another job is there.
Endpoint reach_endpoint(const Options& options, Seconds patience, bool may_host);

/// Node 0's place, with the address and port at which the ranks are to meet. `guest` is the connection of any other
/// node, or null if there is none.
Placement place_of_first_node(const Options& options, const detail::Descriptor* guest);

}  // namespace lockstep::launch
