#include <lockstep/core/error.h>
#include <lockstep/distributed/backends/link.h>

namespace lockstep::detail {
namespace {

[[noreturn]] void refuse() {
  fail("this Lockstep was built without MPI. Build it with -DLOCKSTEP_WITH_MPI=ON, or use 'lockstep launch' and Gloo");
}

}  // namespace

std::optional<std::string> mpi_version() {
  return std::nullopt;
}

void set_mpi_variables() {}

std::shared_ptr<MpiRanks> launched_mpi_ranks(int /*rank*/, int /*size*/, Seconds /*timeout*/) {
  refuse();
}

void release_mpi_ranks(MpiRanks& /*ranks*/) {}

std::unique_ptr<Rendezvous> make_mpi_rendezvous(const std::shared_ptr<MpiRanks>& /*ranks*/) {
  refuse();
}

std::shared_ptr<Link> make_mpi_link(const std::shared_ptr<Health>& /*health*/,
                                    const std::shared_ptr<MpiRanks>& /*ranks*/) {
  refuse();
}

void allow_mpi_finalize(bool /*allowed*/) {}

}  // namespace lockstep::detail
