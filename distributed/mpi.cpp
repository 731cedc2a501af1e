#include <lockstep/distributed/mpi.h>

#include <mutex>
#include <ranges>

#include <lockstep/core/error.h>
#include <lockstep/distributed/backends/mpi_calls.h>
#include <lockstep/distributed/collectives/dispatch.h>

namespace lockstep {
namespace detail {
namespace {

/// Ends the jobs that are still alive when MPI_Finalize begins, since they could not later.
class HostedJobs {
 public:
  static void add(const std::shared_ptr<Job>& job) {
    static auto* const jobs = new HostedJobs;  // MPI may be finalised during exit.
    const std::scoped_lock lock(jobs->mutex_);
    std::erase_if(jobs->jobs_, std::mem_fn(&std::weak_ptr<Job>::expired));
    jobs->jobs_.push_back(job);
  }

 private:
  HostedJobs() {
    int key = MPI_KEYVAL_INVALID;
    check_mpi(MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, end_all, &key, nullptr), "MPI_Comm_create_keyval");
    check_mpi(MPI_Comm_set_attr(MPI_COMM_SELF, key, this), "MPI_Comm_set_attr");
    MPI_Comm_free_keyval(&key);
  }

  static int end_all(MPI_Comm /*self*/, int /*key*/, void* jobs, void* /*extra*/) {
    for (const std::weak_ptr<Job>& weak : static_cast<HostedJobs*>(jobs)->jobs_ | std::views::reverse) {
      if (const std::shared_ptr<Job> job = weak.lock()) job->end();
    }
    return MPI_SUCCESS;
  }

  std::mutex mutex_;
  std::vector<std::weak_ptr<Job>> jobs_;
};

void check_can_host(MPI_Comm communicator) {
  int started = 0;
  int finalized = 0;
  MPI_Initialized(&started);
  MPI_Finalized(&finalized);
  if (started == 0 || finalized != 0) fail("world_from() must be called between MPI_Init and MPI_Finalize");
  if (communicator == MPI_COMM_NULL) fail("world_from() was given MPI_COMM_NULL. Only a communicator's ranks call it");
  int is_inter = 0;
  check_mpi(MPI_Comm_test_inter(communicator, &is_inter), "MPI_Comm_test_inter");
  if (is_inter != 0)
    fail("world_from() was given an intercommunicator. Pass one side, or MPI_Intercomm_merge's result");
}

LaunchInfo launch_within(MPI_Comm communicator, Seconds timeout) {
  LaunchInfo launch{.launcher = Launcher::Host, .hosted_ranks = duplicate_ranks(communicator, timeout)};
  launch.hosted_ranks->is_hosted = true;
  MPI_Comm_rank(communicator, &launch.rank);
  MPI_Comm_size(communicator, &launch.size);
  return launch;
}

}  // namespace
}  // namespace detail

World world_from(MPI_Comm communicator, WorldOptions options) {
  detail::check_can_host(communicator);
  detail::check_timeout(options.timeout);
  options.process.ignore_signals = options.process.set_threads = false;
  const std::shared_ptr<detail::Job> job =
      detail::start_job(detail::launch_within(communicator, options.timeout), options);
  detail::HostedJobs::add(job);
  return detail::Dispatch::world_of(job);
}

}  // namespace lockstep
