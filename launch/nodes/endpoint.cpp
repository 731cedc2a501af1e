#include <lockstep/launch/nodes/endpoint.h>

#include <thread>

#include <lockstep/core/error.h>
#include <lockstep/distributed/startup/sockets.h>
#include <lockstep/launch/nodes/admission.h>
#include <lockstep/launch/output.h>

namespace lockstep::launch {
namespace {

/// Empty if the address is another machine's, or another launcher here has the port.
detail::Descriptor claim_endpoint(const Options& options) {
  if (options.is_host) return *options.is_host ? listen_for_nodes(options) : detail::Descriptor();
  if (!detail::is_own_address(options.master_address)) return {};
  try {
    return listen_for_nodes(options);
  } catch (const Error&) {
    return {};
  }
}

}  // namespace

detail::Descriptor listen_for_nodes(const Options& options) {
  const std::string& host = options.master_address;
  const std::string address = detail::listening_address(host);
  const bool is_hidden = detail::is_loopback(address) && !detail::is_loopback(host);
  if (is_hidden && options.is_host == true) return detail::listen_on(options.master_port, detail::kEveryInterface);
  detail::Descriptor listener = detail::listen_on(options.master_port, address);
  if (is_hidden) {
    say(detail::concat(quote(host), " is ", address,
                       " here, so no other machine can join. For that, name this node by an address that they reach"));
  }
  return listener;
}

/// Both are tried until one works, since on Kubernetes even node 0's own name may take a while to resolve.
Endpoint reach_endpoint(const Options& options, bool may_host) {
  const Seconds patience(options.join_timeout);
  std::string reason = "it does not answer";
  const Seconds each_time = std::min(patience, Seconds(5));
  const auto start = std::chrono::steady_clock::now();
  for (; std::chrono::steady_clock::now() - start < patience; std::this_thread::sleep_for(Seconds(0.1))) {
    if (detail::Descriptor listener = may_host ? claim_endpoint(options) : detail::Descriptor())
      return {.listener = std::move(listener)};
    detail::Channel channel(detail::try_connect(options.master_address, options.master_port, each_time, reason));
    if (!channel.open()) continue;
    if (const std::optional<std::string> job = seek_admission(options, channel, each_time))
      return {.channel = std::move(channel), .job = *job};
    reason = "it does not answer";
  }
  detail::fail("no launcher listened at ", quote(options.master_address), ", port ", options.master_port, ", within ",
               options.join_timeout, " s: ", reason,
               may_host ? ". --rdzv-endpoint must be an address of one of the job's nodes, or that node must have "
                          "--rdzv-conf is_host=1"
                        : ". Check the address and port. If node 0 is lost, start the job again with --resume, and "
                          "another node in its place");
}

}  // namespace lockstep::launch
