#pragma once

#include <memory>
#include <span>
#include <string>

#include <lockstep/distributed/backends/buffer.h>
#include <lockstep/distributed/startup/rendezvous.h>
#include <lockstep/distributed/watchdog/health.h>

namespace lockstep::detail {

struct Transfer {
  int peer;  ///< A rank of the whole job.
  Buffer buffer;
};

/// A back end: it carries bytes between the ranks of the job.
class Link {
 public:
  virtual ~Link() = default;

  /// Runs all the transfers at once, none of them empty, and returns when they are done. Between two ranks, those of
  /// one tag match in order. Throws soon after the job fails.
  virtual void exchange(std::span<const Transfer> sends, std::span<const Transfer> receives, int tag) = 0;
};

/// Listens on `address`, unless GLOO_SOCKET_IFNAME names an interface.
std::shared_ptr<Link> make_gloo_link(const std::shared_ptr<Health>& health, const Store& store, int rank, int size,
                                     const std::string& address, Seconds timeout);

/// The MPI library's name and version, or nothing in a build without MPI.
std::optional<std::string> mpi_version();

/// Sets the environment in which MPI is to start, unless it has.
void set_mpi_variables();

/// Both start MPI if need be, and throw unless it agrees that this is `rank` of `size`.
std::unique_ptr<Rendezvous> make_mpi_rendezvous(int rank, int size);
std::shared_ptr<Link> make_mpi_link(const std::shared_ptr<Health>& health, int rank, int size);

/// Whether MPI, if Lockstep started it, is finalised when the process exits. That waits for all ranks, so it is
/// allowed only between jobs that ended well.
void allow_mpi_finalize(bool allowed);

}  // namespace lockstep::detail
