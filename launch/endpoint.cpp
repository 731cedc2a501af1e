#include <lockstep/launch/endpoint.h>

#include <thread>

#include <lockstep/core/error.h>
#include <lockstep/core/random.h>
#include <lockstep/distributed/startup/sockets.h>

namespace lockstep::launch {
namespace {

/// Empty if the address is another machine's, or another launcher here has the port.
detail::Descriptor claim_endpoint(const Options& options) {
  if (!detail::is_own_address(options.master_address)) return {};
  try {
    return listen_for_nodes(options);
  } catch (const Error&) {
    return {};
  }
}

}  // namespace

int job_number(const Options& options) {
  uint64_t hash = 0;
  for (const unsigned char letter : options.job_name) hash = detail::derive_seed(hash, letter);
  return static_cast<int>(hash % (INT32_MAX / 2));
}

detail::Descriptor listen_for_nodes(const Options& options) {
  return detail::listen_on(options.master_port, detail::is_loopback(options.master_address), options.master_address);
}

/// Both are tried until one works, since on Kubernetes even node 0's own name may take a while to resolve.
Endpoint reach_endpoint(const Options& options, Seconds patience, bool may_host) {
  std::string reason = "it does not answer";
  const auto start = std::chrono::steady_clock::now();
  for (; std::chrono::steady_clock::now() - start < patience; std::this_thread::sleep_for(Seconds(0.1))) {
    if (detail::Descriptor listener = may_host ? claim_endpoint(options) : detail::Descriptor())
      return {.listener = std::move(listener)};
    if (detail::Descriptor connection =
            detail::try_connect(options.master_address, options.master_port, std::min(patience, Seconds(5)), reason))
      return {.connection = std::move(connection)};
  }
  detail::fail("no launcher listened at ", quote(options.master_address), ", port ", options.master_port, ", within ",
               options.join_timeout, " s: ", reason,
               may_host ? ". --rdzv-endpoint must be an address of one of the job's nodes"
                        : ". To go on, start the job again with --resume, and another node as its --rdzv-endpoint");
}

}  // namespace lockstep::launch
