#pragma once

#include <functional>
#include <memory>
#include <span>

#include <mpi.h>

#include <lockstep/core/text.h>

namespace lockstep::detail {

struct MpiRanks {
  MPI_Comm communicator = MPI_COMM_NULL;

  /// Whether a program handed it over, and so makes calls of its own at any time.
  bool is_hosted = false;
};

/// Throws unless `status` is success.
void check_mpi(int status, const char* function);

/// A communicator of one job's own. A collective.
std::shared_ptr<MpiRanks> duplicate_ranks(MPI_Comm communicator, Seconds timeout);

/// Waits for the requests, until `check_patience` throws. It polls, since a blocking call cannot be interrupted. The
/// first `receives` of them are receives, which are then withdrawn.
void complete_requests(std::span<MPI_Request> requests, const std::function<void(Seconds waited)>& check_patience,
                       size_t receives = 0);

}  // namespace lockstep::detail
