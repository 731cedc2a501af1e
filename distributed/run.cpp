#include <lockstep/distributed/run.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <ranges>

#include <lockstep/core/abandoned_threads.h>
#include <lockstep/core/console.h>
#include <lockstep/core/error.h>
#include <lockstep/core/log.h>
#include <lockstep/distributed/collectives/dispatch.h>
#include <lockstep/distributed/gpu/fault_handler.h>
#include <lockstep/distributed/job_identity.h>
#include <lockstep/distributed/startup/overrides.h>
#include <lockstep/distributed/watchdog/lifeline.h>

namespace lockstep {
namespace detail {
namespace {

/// How long a rank of a failed job has to notice and unwind.
constexpr Seconds kUnwindTime{5};

/// mpirun ends all ranks when the first one exits, so those with nothing to print let the one that has go first.
constexpr Seconds kAnnounceTime{0.3};

/// Ends the process if it is still alive some time after `arm`: the last resort for code that cannot be interrupted.
class Backstop {
 public:
  Backstop() = default;
  Backstop(const Backstop&) = delete;
  Backstop& operator=(const Backstop&) = delete;

  ~Backstop() {
    cancel_.set_value();
    if (thread_.joinable()) thread_.join();
  }

  /// `first` runs at once on another thread. `last` runs after `patience`, and gives the exit status.
  void arm(Seconds patience, std::function<void()> first, std::function<int()> last) {
    thread_ =
        std::thread([patience, first = std::move(first), last = std::move(last), cancelled = cancel_.get_future()] {
          [[maybe_unused]] const auto started =
              std::async(std::launch::async, first);  // It may block on a stalled stream.
          if (cancelled.wait_for(patience) == std::future_status::timeout) std::_Exit(last());
        });
  }

 private:
  std::promise<void> cancel_;
  std::thread thread_;
};

int status_for(const Failure& failure, int rank) {
  const std::vector<int>& culprits = failure.verdict.culprits;
  return culprits.empty() || std::ranges::count(culprits, rank) > 0 ? kExitFailure : kExitBystander;
}

/// MPI's start-up does not say who is missing.
std::string blame_frozen(const std::multimap<int, pid_t>& frozen) {
  std::vector<int> ranks;
  std::ranges::unique_copy(std::views::keys(frozen), std::back_inserter(ranks));
  return ranks.empty() ? "" : concat(". The process of ", name_ranks(ranks), " is frozen");
}

std::shared_ptr<Job> meet(const LaunchInfo& launch, const WorldOptions& options) {
  const Seconds timeout = options.timeout;
  Backstop backstop;  // MPI_Init has no timeout of its own.
  if (launch.size > 1 && timeout > Seconds(0)) {
    backstop.arm(
        std::min(timeout, Seconds(1e7)) + kUnwindTime, [] {},
        [timeout, launch] {
          const auto frozen = frozen_neighbours(launch);
          const std::string blame = blame_frozen(frozen);
          if (blame.empty()) std::this_thread::sleep_for(Seconds(1));  // A rank on another node may know more.
          log::error("the job did not start within the timeout of ", timeout.count(), " s",
                     blame.empty() ? ": a rank is missing or frozen" : blame);
          // mpirun hangs if a rank is greeting it while it ends the job, and it would wake this one to do just that.
          for (const auto& [rank, process] : frozen) kill(process, SIGKILL);
          return kExitFailure;
        });
  }
  return std::make_shared<Job>(launch, options);
}

/// Runs `body` in a job that has met, and sees to it that a failure is told once and ends this rank.
int supervise(Job& job, const std::function<void()>& body) {
  const int rank = job.launch().rank;
  const Health& health = job.health();
  std::once_flag announced;
  const auto announce = [&] {
    std::call_once(announced, [&] {
      console::set_status("");
      if (const auto failure = health.failure(); failure && failure->announces) log::error(failure->message);
    });
  };
  Backstop backstop;
  job.health().on_failure([&] {
    backstop.arm(kUnwindTime, announce, [&] { return status_for(health.failure().value_or(Failure()), rank); });
  });
  const auto report_gpu_fault = [&](const std::string& fault) {
    const Failure failure = job.health().raise({Alarm::Kind::Threw, rank, fault});
    announce();
    return status_for(failure, rank);
  };
  const GpuFaultHandler fault_handler([&] { return job.device(); }, report_gpu_fault);

  try {
    int status = kExitSuccess;
    try {
      body();
    } catch (const Stopped& stop) {
      log::info(stop.what());
      status = kExitStopped;
    }
    job.finish([&] { wake_if_frozen(job.options().timeout); });
    return status;
  } catch (...) {
    const std::string message = message_of();
    const bool is_own = !health.failed();
    const Failure failure = job.fail_with(std::current_exception());
    announce();
    // Two ranks can fail at once for different reasons. Errors that merely follow from a lost rank are left out.
    if (is_own && failure.verdict.thrower >= 0 && message != failure.verdict.cause) log::error(message);
    if (!failure.announces) std::this_thread::sleep_for(kAnnounceTime);
    return status_for(failure, rank);
  }
}

/// With a `usage_error`, the ranks still meet, so that it is printed once and none is left waiting.
int run_job(const WorldOptions& options, const Program& program, const std::optional<std::string>& usage_error) {
  // Under a launcher, standard output is a pipe, and a rank's lines would otherwise appear late or never.
  static_cast<void>(std::setvbuf(stdout, nullptr, _IOLBF, 0));
  std::optional<LaunchInfo> launch;
  std::shared_ptr<Job> job;
  try {
    launch = detect_launch();
    job = meet(*launch, usage_error ? WorldOptions{.timeout = Seconds(10), .process = options.process} : options);
  } catch (...) {
    log::error(usage_error.value_or(message_of() + (launch ? blame_frozen(frozen_neighbours(*launch)) : "")));
    return usage_error || !launch ? kExitUsage : kExitFailure;
  }
  const int status = supervise(*job, [&] {
    if (usage_error) fail(*usage_error);
    job->connect(options);
    World world = Dispatch::world_of(job);
    program(world);
  });
  if (has_abandoned_threads) {
    static_cast<void>(std::fflush(nullptr));
    std::_Exit(status);
  }
  return usage_error ? kExitUsage : status;
}

}  // namespace
}  // namespace detail

int run(const WorldOptions& options, const Program& program) {
  try {
    static_cast<void>(detail::Overrides());
  } catch (const Error& error) {
    return detail::run_job(options, program, error.what());
  }
  return detail::run_job(options, program, std::nullopt);
}

int run(int argc, const char* const* argv, const Program& program) {
  Flags flags;
  flags.detail_ignore_unknown();
  return run(argc, argv, flags, program);
}

int run(int argc, const char* const* argv, Flags& flags, const Program& program) {
  return run(argc, argv, flags, ProcessSetup(), program);
}

int run(int argc, const char* const* argv, Flags& flags, const ProcessSetup& process, const Program& program) {
  std::string backend = "auto";
  std::string device = "auto";
  bool no_shared_memory = false;
  double timeout = WorldOptions().timeout.count();
  int64_t seed = 0;
  bool log_all_ranks = false;
  std::string tf32 = "auto";
  bool autotune = false;
  bool rank_ordered = false;
  std::optional<int64_t> piece_size;
  int64_t exact_threads = 1;
  const auto programs_own = flags.detail_identity();  // Before ours are added: start-up compares those that count.
  try {
    flags.add("--seed", seed, "Seed of the initial weights, the data order and dropout", 0);
    flags.add("--device", device, "What the ranks compute on. auto is cuda if a GPU is visible",
              {detail::kDeviceKindNames.begin(), detail::kDeviceKindNames.end()});
    flags.add("--backend", backend, "Transport between ranks. auto is nccl on GPUs, else mpi under mpirun, else gloo",
              {detail::kBackendNames.begin(), detail::kBackendNames.end()});
    flags.add("--no-shared-memory", no_shared_memory, "Use the back end within a node too");
    flags.add("--timeout", timeout, "Seconds that a rank waits for the others before the job fails", 0.1);
    flags.add("--log-all-ranks", log_all_ranks, "Print info lines from every rank");
    flags.add("--cuda-tf32", tf32, "TF32 for float32 on GPUs. auto is for convolutions only", {"auto", "on", "off"});
    flags.add("--cuda-autotune", autotune, "Let cuDNN time its algorithms, and take the fastest");
    flags.add("--rank-ordered", rank_ordered, "Sum in rank order, for the same bits on every back end");
    flags.add("--exact", piece_size, "Compute in pieces of so many samples, for the same bits on any number of ranks",
              1);
    flags.add("--exact-threads", exact_threads, "Threads of each rank under --exact", 1);
    if (const auto help = flags.parse(argc, argv)) {
      if (detail::detect_launch().rank == 0) std::cout << *help << std::flush;
      return kExitSuccess;
    }
  } catch (const Error& error) {
    return detail::run_job({.process = process}, program, error.what());
  }
  detail::set_program_flags(programs_own());
  if (log_all_ranks) log::set_all_ranks(true);
  std::optional<ExactMode> exact;
  if (piece_size) exact = {*piece_size, static_cast<int>(std::min<int64_t>(exact_threads, INT32_MAX))};
  const auto transport = static_cast<Backend>(detail::index_of_choice("back end", backend, detail::kBackendNames));
  const auto kind =
      static_cast<DeviceKind>(detail::index_of_choice("kind of device", device, detail::kDeviceKindNames));
  return run({transport, !no_shared_memory, Seconds(timeout), static_cast<uint64_t>(seed), kind,
              tf32 == "auto" ? std::nullopt : std::optional(tf32 == "on"), autotune, process, rank_ordered, exact},
             program);
}

}  // namespace lockstep
