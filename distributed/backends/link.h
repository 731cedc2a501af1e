#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include <lockstep/distributed/backends/buffer.h>
#include <lockstep/distributed/startup/rendezvous.h>
#include <lockstep/distributed/watchdog/health.h>

namespace lockstep::detail {

struct Transfer {
  int peer;  ///< A rank of the whole job.
  Buffer buffer;
};

/// A back end's own collectives among a fixed set of ranks, all of which are known to be making the call. Counts fit
/// an `int`, and sums are of float32, float64, int32 or int64.
class Communicator {
 public:
  virtual ~Communicator() = default;

  virtual void all_to_all(const Buffer& sent, const Partition& by_receiver, const Buffer& received,
                          const Partition& by_sender) = 0;
  virtual void broadcast(const Buffer& buffer, int root) = 0;
  virtual void all_reduce_sum(const Buffer& buffer) = 0;

  // As in Collectives. A back end that has nothing better for them than its all-to-all returns false.

  virtual bool reduce_scatter_sum(const Buffer& /*whole*/, const Partition& /*parts*/) { return false; }
  virtual bool all_gather(const Buffer& /*whole*/, const Partition& /*parts*/) { return false; }
};

/// A back end: what connects the ranks of the job. One thread at a time uses it.
class Link {
 public:
  virtual ~Link() = default;

  /// Runs all the transfers at once, none of them empty, and returns when they are done. Between two ranks, those of
  /// one tag match in order. Throws soon after the job fails.
  virtual void exchange(std::span<const Transfer> sends, std::span<const Transfer> receives, int tag) = 0;

  /// Among the job's ranks `members`, of which this is number `rank`. The first call for a list is a collective of it.
  virtual Communicator& among(const std::vector<int>& members, int rank) = 0;

  /// Whether another thread than the program's may use it.
  [[nodiscard]] virtual bool allows_own_thread() const { return true; }

  /// For the good end of the job.
  virtual void close() {}
};

struct GlooPlace {
  std::string address;         ///< On which it listens, unless GLOO_SOCKET_IFNAME names an interface.
  std::vector<int> node_cpus;  ///< On which its socket thread may run. Empty for only the caller's.
};

std::shared_ptr<Link> make_gloo_link(const std::shared_ptr<Health>& health, const Store& store, int rank, int size,
                                     const GlooPlace& place, Seconds timeout);

/// The MPI library's name and version, or nothing in a build without MPI.
std::optional<std::string> mpi_version();

/// Sets the environment in which MPI is to start, unless it has.
void set_mpi_variables();

/// The ranks of a job as an MPI communicator, which the program's own messages cannot meet. See mpi_calls.h.
struct MpiRanks;

/// All that the launcher started. It starts MPI if need be, and throws unless that agrees that this is `rank` of
/// `size`.
std::shared_ptr<MpiRanks> launched_mpi_ranks(int rank, int size, Seconds timeout);

/// Frees the communicator of a job that has ended well.
void release_mpi_ranks(MpiRanks& ranks);

std::unique_ptr<Rendezvous> make_mpi_rendezvous(const std::shared_ptr<MpiRanks>& ranks);
std::shared_ptr<Link> make_mpi_link(const std::shared_ptr<Health>& health, const std::shared_ptr<MpiRanks>& ranks);

/// Whether MPI, if Lockstep started it, is finalised when the process exits. That waits for all ranks, so it is
/// allowed only between jobs that ended well.
void allow_mpi_finalize(bool allowed);

}  // namespace lockstep::detail
