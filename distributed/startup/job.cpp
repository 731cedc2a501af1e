#include <lockstep/distributed/startup/job.h>

#include <algorithm>

#include <ATen/ops/zeros.h>

#include <lockstep/core/error.h>
#include <lockstep/core/log.h>
#include <lockstep/core/stream.h>
#include <lockstep/distributed/backends/tensor_collectives.h>
#include <lockstep/distributed/exact/terms.h>
#include <lockstep/distributed/gpu/nccl_link.h>
#include <lockstep/distributed/gpu/placement.h>
#include <lockstep/distributed/job_error.h>
#include <lockstep/distributed/startup/cores.h>
#include <lockstep/distributed/startup/process_setup.h>
#include <lockstep/distributed/startup/threads.h>
#include <lockstep/distributed/watchdog/lifeline.h>

namespace lockstep::detail {
namespace {

constexpr Seconds kLongestTimeout{365.0 * 24 * 3600};

/// Where the process's latest job computes.
std::atomic<c10::Device> process_device = c10::Device(c10::kCPU);

Backend choose_host_backend(Backend wanted, const LaunchInfo& launch) {
  if (wanted == Backend::Auto || wanted == Backend::Nccl) {
    return launch.hosted_ranks || (launch.launcher == Launcher::Mpirun && mpi_version()) ? Backend::Mpi : Backend::Gloo;
  }
  if (wanted == Backend::Mpi && launch.size > 1 && !launch.hosted_ranks && launch.launcher != Launcher::Mpirun &&
      launch.launcher != Launcher::Srun) {
    fail("the mpi back end needs mpirun, but these ranks were started by ", to_string(launch.launcher),
         ". Start them with mpirun, or use --backend gloo");
  }
  return wanted;
}

}  // namespace

Job::Job() : device_(process_device), everyone_(std::make_shared<Group>(fabric_, all_ranks(1), 0)), finished_(true) {}

Job::Job(const LaunchInfo& launch, const WorldOptions& options) : launch_(launch) {
  check_timeout(options.timeout);
  options_.timeout = std::min(options.timeout, kLongestTimeout);
  options_.process = options.process;
  set_log_rank(launch.rank);
  prepare_process(launch, options);
  end_with_launcher(launch);
  wake_if_frozen(std::nullopt);
  allow_mpi_finalize(false);
  meeting_.emplace(launch, options_.timeout);
  launch_.attempt = meeting_->attempt();
  if (launch.launcher == Launcher::Torchrun) recall_torchrun_job(launch_, *meeting_);
  fabric_->rank = launch.rank;
  fabric_->node_of_rank = meeting_->layout().node_of_rank;
  if (launch.size > 1) {
    watchdog_ = std::make_unique<Watchdog>(
        fabric_->health,
        Watchdog::Setup{launch.rank, fabric_->node_of_rank, options_.timeout, meeting_->take_channels()});
  }
}

void Job::end() noexcept {
  if (finished_ || health().failed()) return executor_.run([] {});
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
  const Backend host_backend = choose_host_backend(options.backend, launch_);
  device_ = choose_device(options, gpu_platform().get(), meeting_->layout().local_rank_of_rank[launch_.rank]);
  const bool uses_nccl = !device_.is_cpu() && (options.backend == Backend::Auto || options.backend == Backend::Nccl);
  options_.backend = uses_nccl ? Backend::Nccl : host_backend;
  options_.shared_memory = options.shared_memory;
  fabric_->rank_ordered = options_.rank_ordered = options.rank_ordered;
  options_.exact = options.exact;
  options_.cuda_tf32 = options.cuda_tf32;
  set_up_kernels(options.process);
  if (options.exact) exact_terms_ = exact_terms_of(options, device_);
  set_seed(options.seed);
  check_options_agree();
  if (uses_nccl) {
    meeting_->decide(gpu_platform()->identity(device_.index()), [](const std::vector<std::string>& identities) {
      check_gpus_differ(identities);
      return "";
    });
  }

  process_device = device_;
  fabric_->has_own_core = set_up_process(launch_, *meeting_, device_, options) > 0.999;
  if (device_.is_cpu() && fabric_->has_own_core) executor_.share_core();
  fabric_->shared_memory = options.shared_memory;
  if (host_backend == Backend::Mpi) {
    fabric_->link = make_mpi_link(fabric_->health, meeting_->mpi_ranks());
    if (!fabric_->link->allows_own_thread()) executor_.forgo_own_thread();
  } else if (launch_.size > 1) {
    GlooPlace place{meeting_->own_address()};
    if (options.process.set_threads) place.node_cpus = cpus_of(cpus_of_node(launch_, *meeting_));
    fabric_->link = make_gloo_link(fabric_->health, *with_prefix(*meeting_->store(), "gloo"), launch_.rank,
                                   launch_.size, place, options_.timeout);
  }

  if (uses_nccl) {
    fabric_->nccl = std::make_shared<NcclLink>(
        fabric_->health, NcclLink::Setup{gpu_platform(), launch_.size > 1 ? meeting_->store() : nullptr, device_,
                                         launch_.rank, options_.timeout});
  }

  // There is no group to check a call yet, but the watchdog must time this wait too.
  const auto members = std::make_shared<const std::vector<int>>(all_ranks(launch_.size));
  health().enter({.label = Label("start-up")}, members);
  everyone_ = std::make_shared<Group>(fabric_, *members, 0);
  fabric_->next_tag = Fabric::kTagsOfGroup;
  health().leave();
  if (uses_nccl) try_nccl();
}

/// NCCL connects at its first collective, which should fail now rather than after the data has loaded.
void Job::try_nccl() {
  const OnSideStream aside(device_, SideStream::Communication);
  const at::Tensor probe = at::zeros({1}, device_);
  everyone_->checked_tensor_call(
      {.operation = Operation::AllReduce, .label = Label("the start of NCCL"), .on_gpu = true}, {},
      [&](TensorCollectives& ranks) {
        ranks.all_reduce(probe, {});
        fabric_->nccl->drain();
      });
}

void Job::check_options_agree() {
  const std::string own =
      concat("device ", c10::DeviceTypeName(device_.type(), true), ", back end ", to_string(options_.backend),
             ", shared memory ", options_.shared_memory ? "on" : "off", ", seed ", options_.seed,
             options_.rank_ordered ? ", rank-ordered" : "", options_.exact ? ", exact with " : "", exact_terms_);
  const std::string difference = meeting_->decide(own, [&](const std::vector<std::string>& settings) {
    if (std::ranges::count(settings, own) == std::ssize(settings)) return std::string();
    return "the ranks were started with different options:" + list_by_rank(all_ranks(launch_.size), settings);
  });
  if (!difference.empty()) throw JobError(health().raise({Alarm::Kind::Mismatch, launch_.rank, difference}).message);
}

void Job::set_seed(uint64_t seed) {
  options_.seed = seed;
  if (meeting_ && !launch_.hosted_ranks) seed_generators(options_, generator_stream(launch_.rank), device_);
}

void Job::finish(const std::function<void()>& before_parting) {
  if (std::exchange(finished_, true)) return;
  executor_.run([&] {
    everyone_->checked_call({.operation = Operation::Finish}, {}, [&](Collectives& ranks) {
      if (!fabric_->nccl) return;
      fabric_->nccl->drain();
      ranks.barrier();
      fabric_->nccl->shut_down();
    });
  });
  if (watchdog_) {
    before_parting();
    watchdog_->finish();
  }
  health().check();
  health().close();
  if (fabric_->link) fabric_->link->close();
  meeting_->close();
  allow_mpi_finalize(true);
}

Failure Job::fail_with(const std::exception_ptr& exception) {
  Alarm alarm{Alarm::Kind::Threw, launch_.rank, message_of(exception)};
  try {
    std::rethrow_exception(exception);
  } catch (const SharedError& error) {
    alarm.rank = error.origin;
  } catch (...) {  // NOLINT(bugprone-empty-catch): any other is this rank's own
  }
  Failure failure = health().raise(alarm);
  if (fabric_->nccl) fabric_->nccl->close();
  return failure;
}

std::shared_ptr<Job> start_job(const LaunchInfo& launch, const WorldOptions& options) {
  auto job = std::make_shared<Job>(launch, options);
  try {
    job->connect(options);
  } catch (...) {
    throw JobError(job->fail_with(std::current_exception()).message);
  }
  return job;
}

void check_timeout(Seconds timeout) {
  if (!(timeout > Seconds(0))) fail("the timeout must be more than 0 seconds, not ", timeout.count());
}

}  // namespace lockstep::detail
