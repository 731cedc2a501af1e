#include <lockstep/distributed/job.h>

#include <algorithm>
#include <numeric>

#include <lockstep/core/error.h>
#include <lockstep/core/log.h>
#include <lockstep/distributed/job_error.h>
#include <lockstep/distributed/operators/matmul.h>
#include <lockstep/distributed/startup/process_setup.h>

namespace lockstep::detail {
namespace {

constexpr Seconds kLongestTimeout{365.0 * 24 * 3600};

Backend choose_backend(Backend wanted, const LaunchInfo& launch) {
  if (wanted == Backend::Auto)
    return launch.launcher == Launcher::Mpirun && mpi_version() ? Backend::Mpi : Backend::Gloo;
  if (wanted == Backend::Nccl)
    fail("the nccl back end is not available: this Lockstep has no CUDA support. Use gloo or mpi");
  if (wanted == Backend::Mpi && launch.size > 1 && launch.launcher != Launcher::Mpirun &&
      launch.launcher != Launcher::Srun) {
    fail("the mpi back end needs mpirun, but these ranks were started by ", to_string(launch.launcher),
         ". Start them with mpirun, or use --backend gloo");
  }
  return wanted;
}

std::vector<int> all_ranks(int size) {
  std::vector<int> ranks(size);
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

}  // namespace

Job::Job() : everyone_(std::make_shared<Group>(fabric_, all_ranks(1), fabric_->next_tag++)), finished_(true) {}

Job::Job(const LaunchInfo& launch, Seconds timeout) : launch_(launch) {
  if (!(timeout > Seconds(0))) fail("the timeout must be more than 0 seconds, not ", timeout.count());
  options_.timeout = std::min(timeout, kLongestTimeout);
  set_log_rank(launch.rank);
  allow_mpi_finalize(false);
  remove_openmp_marker();
  if (launch.size > 1) prepare_for_connections();
  meeting_.emplace(launch, options_.timeout);
  fabric_->rank = launch.rank;
  fabric_->node_of_rank = meeting_->layout().node_of_rank;
  if (launch.size > 1) {
    watchdog_ = std::make_unique<Watchdog>(
        fabric_->health,
        Watchdog::Setup{launch.rank, fabric_->node_of_rank, options_.timeout, meeting_->take_channels()});
  }
}

Job::~Job() {
  if (finished_ || health().failed()) return;
  try {
    if (std::uncaught_exceptions() > exceptions_at_start_ || !everyone_) {
      fail_with(std::make_exception_ptr(Error("its World was destroyed by an exception")));
    } else {
      finish();
    }
  } catch (...) {
    log::error(message_of());
  }
}

void Job::connect(const WorldOptions& options) {
  if (!meeting_) return;
  options_.backend = choose_backend(options.backend, launch_);
  options_.shared_memory = options.shared_memory;
  set_seed(options.seed);
  check_options_agree();

  keep_freed_memory();
  choose_matmul();
  fabric_->has_own_core = set_thread_count(launch_, *meeting_) > 0.999;
  fabric_->shared_memory = options.shared_memory;
  if (options_.backend == Backend::Mpi) {
    fabric_->link = make_mpi_link(fabric_->health, launch_.rank, launch_.size);
  } else if (launch_.size > 1) {
    fabric_->link = make_gloo_link(fabric_->health, *with_prefix(*meeting_->store(), "gloo"), launch_.rank,
                                   launch_.size, meeting_->own_address(), options_.timeout);
  }

  // There is no gate yet, but the watchdog must time this wait too.
  const auto members = std::make_shared<const std::vector<int>>(all_ranks(launch_.size));
  health().enter({.label = Label("start-up")}, members);
  everyone_ = std::make_shared<Group>(fabric_, *members, fabric_->next_tag++);
  health().leave();
}

void Job::check_options_agree() {
  if (!meeting_) return;
  const std::vector<std::string> settings =
      meeting_->all_gather(concat("back end ", to_string(options_.backend), ", shared memory ",
                                  options_.shared_memory ? "on" : "off", ", seed ", options_.seed));
  if (std::ranges::count(settings, settings.front()) == std::ssize(settings)) return;
  const std::string text =
      "the ranks were started with different options:" + list_by_rank(all_ranks(launch_.size), settings);
  throw JobError(health().raise({Alarm::Kind::Mismatch, launch_.rank, text}).message);
}

void Job::set_seed(uint64_t seed) {
  options_.seed = seed;
  if (meeting_) seed_generators(seed, launch_.rank);
}

void Job::finish() {
  if (std::exchange(finished_, true)) return;
  executor_.run([&] { everyone_->barrier({.operation = Operation::Finish}); });
  if (watchdog_) watchdog_->finish();
  health().check();
  health().close();
  allow_mpi_finalize(true);
}

Failure Job::fail_with(const std::exception_ptr& exception) {
  try {
    std::rethrow_exception(exception);
  } catch (const SharedError& error) {
    return health().raise({Alarm::Kind::Threw, error.origin, error.what()});
  } catch (...) {
    return health().raise({Alarm::Kind::Threw, launch_.rank, message_of()});
  }
}

}  // namespace lockstep::detail
