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

std::unique_ptr<Rendezvous> make_mpi_rendezvous(int /*rank*/, int /*size*/) {
  refuse();
}

std::shared_ptr<Link> make_mpi_link(const std::shared_ptr<Health>& /*health*/, int /*rank*/, int /*size*/) {
  refuse();
}

void allow_mpi_finalize(bool /*allowed*/) {}

}  // namespace lockstep::detail
