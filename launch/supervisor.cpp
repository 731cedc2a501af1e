#include <lockstep/launch/supervisor.h>

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstring>

#include <lockstep/core/environment.h>
#include <lockstep/core/exit_status.h>
#include <lockstep/distributed/backends/buffer.h>
#include <lockstep/distributed/startup/cores.h>
#include <lockstep/distributed/startup/progress.h>
#include <lockstep/distributed/startup/resize_signal.h>
#include <lockstep/distributed/startup/sockets.h>
#include <lockstep/launch/output.h>
#include <lockstep/launch/process.h>
#include <lockstep/launch/relay.h>
#include <lockstep/launch/signal_queue.h>

namespace lockstep::launch {
namespace {

using Clock = std::chrono::steady_clock;
using detail::concat;
using detail::Descriptor;

/// After a failure, the other ranks have this long to say why and end by themselves. SIGTERM follows, then SIGKILL.
constexpr Seconds kTimeToEnd{3};
constexpr Seconds kTimeToTerminate{2};

/// The cause is known then, and the ranks may be waiting for one that is frozen.
constexpr Seconds kTimeAfterLoss{1};

/// The CPUs of each local rank: an even share of the cores, or no binding if there are too few.
std::vector<std::vector<int>> divide_cpus(const Options& options) {
  std::vector<std::vector<int>> shares(options.ranks);
  const auto cores = detail::cpus_by_core();
  if (!options.bind || std::ssize(cores) < options.ranks) return shares;
  const auto parts = detail::Partition::even(std::ssize(cores), options.ranks);
  auto core = cores.begin();
  for (int rank = 0; rank < options.ranks; ++rank) {
    for (int64_t i = 0; i < parts.length(rank); ++i, ++core)
      shares[rank].insert(shares[rank].end(), core->second.begin(), core->second.end());
  }
  return shares;
}

std::shared_ptr<Descriptor> open_log(const std::filesystem::path& folder, int rank) {
  if (folder.empty()) return nullptr;
  prepare_folder(folder);
  const std::filesystem::path path = folder / concat("rank-", rank, ".log");
  auto log = std::make_shared<Descriptor>(open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
  if (!*log) detail::fail_with_errno("cannot write ", quote(path.string()));
  return log;
}

class Supervisor {
 public:
  Supervisor(const Options& options, const Placement& placement, OtherNodes& others)
      : options_(options), placement_(placement), others_(others) {
    prctl(PR_SET_CHILD_SUBREAPER, 1);
  }
  Supervisor(const Supervisor&) = delete;
  Supervisor& operator=(const Supervisor&) = delete;

  void start(const Attempt& attempt) {
    const std::vector<std::vector<int>> cpus = divide_cpus(options_);
    for (int local_rank = 0; local_rank < options_.ranks; ++local_rank) {
      const int rank = placement_.first_rank + local_rank;
      const auto log = open_log(options_.log_folder, rank);
      Rank started{rank, 0, Relay(STDOUT_FILENO, log), Relay(STDERR_FILENO, log)};
      started.process = spawn({.command = options_.command,
                               .variables = variables_for(local_rank, !cpus[local_rank].empty(), attempt),
                               .cpus = cpus[local_rank],
                               .reads_input = rank == 0,
                               .output = started.output.take_writing_end(),
                               .errors = started.errors.take_writing_end()});
      guardian_.watch(started.process);
      ranks_.push_back(std::move(started));
    }
  }

  void announce_own(const std::string& report, bool is_final) {
    others_.announce(Failure{concat("on node ", placement_.node_rank, ", ", report), is_final});
  }

  Ending wait() {
    while (!running_ranks().empty()) {
      relay_output();
      while (const int signal = signals_.take()) handle(signal);
      reap();
      if (const auto failure = others_.failure_elsewhere()) note_failure_elsewhere(*failure);
      if (others_.wants_resize()) ask_for_resize();
      enforce_deadlines();
    }
    kill_strays(earlier_children_);
    if (!culprit_status_ && has_bystanders_) say("the ranks here ended because of a failure elsewhere in the job");
    const int status = culprit_status_.value_or(has_bystanders_ ? kExitFailure : calm_status_);
    if (status == kExitSuccess) others_.announce_success();
    others_.announce(std::nullopt);
    return {status, asked_to_stop_, is_final_ || status == kExitUsage, fault_, has_progressed_};
  }

 private:
  [[nodiscard]] std::map<std::string, std::string> variables_for(int local_rank, bool is_bound,
                                                                 const Attempt& attempt) const {
    std::map<std::string, std::string> variables{{"RANK", concat(placement_.first_rank + local_rank)},
                                                 {"WORLD_SIZE", concat(placement_.world_size)},
                                                 {"LOCAL_RANK", concat(local_rank)},
                                                 {"LOCAL_WORLD_SIZE", concat(options_.ranks)},
                                                 {"GROUP_RANK", concat(placement_.node_rank)},
                                                 {"MASTER_ADDR", placement_.master_address(options_)},
                                                 {"MASTER_PORT", concat(placement_.store_port)},
                                                 {"LOCKSTEP_BIND", is_bound ? "cores" : "none"},
                                                 {"LOCKSTEP_ELASTIC", options_.is_elastic() ? "1" : "0"},
                                                 {"LOCKSTEP_JOB_ID", attempt.job_id},
                                                 {"LOCKSTEP_RESTART_COUNT", concat(attempt.number)}};
    if (options_.is_elastic()) variables[detail::kLauncherVariable] = concat(getpid());
    // A program may record its environment, which must not give away what admits to all of a user's jobs.
    if (options_.secret) variables[detail::kSecretVariable] = options_.secret->sign("ranks");
    // Open MPI may load UCX, which then spends a third of a second hooking the allocator for the sake of a network.
    if (options_.nodes == 1 && !detail::process_variable("UCX_MEM_EVENTS")) variables["UCX_MEM_EVENTS"] = "no";
    return variables;
  }

  struct Rank {
    int number;
    pid_t process;  ///< 0 once it has ended.
    Relay output;
    Relay errors;
  };

  [[nodiscard]] std::vector<int> running_ranks() const {
    std::vector<int> numbers;
    for (const Rank& rank : ranks_) {
      if (rank.process != 0) numbers.push_back(rank.number);
    }
    return numbers;
  }

  /// Waits a moment for output or a signal. Ranks whose output is not being read wait in turn, as without a launcher.
  void relay_output() {
    constexpr size_t kLongestQueue = size_t{1} << 20U;
    const size_t queued = write_queued();
    std::vector<int> descriptors{signals_.descriptor()};
    if (queued < kLongestQueue) {
      for (const Rank& rank : ranks_)
        descriptors.insert(descriptors.end(), {rank.output.descriptor(), rank.errors.descriptor()});
    }
    detail::wait_readable(descriptors, Seconds(queued > 0 ? 0.001 : 0.1));
    if (queued >= kLongestQueue) return;
    for (Rank& rank : ranks_) {
      rank.output.pump();
      rank.errors.pump();
    }
  }

  void send(int signal) const {
    for (const Rank& rank : ranks_) {
      if (rank.process != 0) kill(-rank.process, signal);
    }
  }

  static void set_deadline(Clock::time_point& deadline, Seconds from_now) {
    deadline = std::min(deadline, Clock::now() + std::chrono::duration_cast<Clock::duration>(from_now));
  }

  void handle(int signal) {
    has_progressed_ = has_progressed_ || signal == detail::kProgressSignal;
    if (signal == SIGCHLD || signal == detail::kProgressSignal) return;
    if (signal == SIGTSTP) {
      send(SIGSTOP);
      static_cast<void>(raise(SIGSTOP));
      send(SIGCONT);
      return;
    }
    if (signal == SIGINT && std::exchange(interrupted_, true)) {
      culprit_status_ = kSignalStatusBase + SIGINT;
      set_deadline(kill_at_, Seconds(0));
      return;
    }
    send(signal);
    if (signal == SIGUSR1 || signal == SIGUSR2) return;  // The program may have its own use for these, and go on.
    if (signal == SIGINT) say("stopping the ranks. Press Ctrl-C again to end them at once");
    asked_to_stop_ = true;
    others_.announce_leaving();
    status_if_killed_ = kSignalStatusBase + signal;
    set_deadline(kill_at_, Seconds(options_.stop_timeout));
  }

  void reap() {
    // Looking before reaping keeps the process's number, and so its group's, from being reused before the kill.
    for (siginfo_t info{}; waitid(P_ALL, 0, &info, WEXITED | WNOHANG | WNOWAIT) == 0 && info.si_pid != 0; info = {}) {
      const auto rank = std::ranges::find(ranks_, info.si_pid, &Rank::process);
      if (rank != ranks_.end()) {
        kill(-rank->process, SIGKILL);
        guardian_.forget(std::exchange(rank->process, 0));
        rank->output.drain();
        rank->errors.drain();
        note_end(rank->number, info);
      }
      waitpid(info.si_pid, nullptr, 0);
    }
  }

  void note_end(int rank, const siginfo_t& info) {
    const bool exited = info.si_code == CLD_EXITED;
    const int status = exited ? info.si_status : kSignalStatusBase + info.si_status;
    if (status == kExitSuccess || has_intervened_) return;
    if (status == kExitStopped) {
      calm_status_ = kExitStopped;
      set_deadline(kill_at_, Seconds(options_.stop_timeout));
      return;
    }
    wind_down();
    if (status != kExitBystander) fault_ = std::max(fault_, status == kExitFailure ? Fault::Threw : Fault::Crashed);
    if (status == kExitBystander) {
      has_bystanders_ = true;
    } else if (!culprit_status_) {
      culprit_status_ = status;
      const std::string report = exited ? concat("rank ", rank, " exited with status ", status)
                                        : concat("rank ", rank, " was killed by signal ", info.si_status, " (",
                                                 strsignal(info.si_status), ')');
      say(report);
      announce_own(report, status == kExitUsage);
    }
  }

  void note_failure_elsewhere(const Failure& failure) {
    say(failure.report);
    is_final_ = is_final_ || failure.is_final;
    others_.announce(failure);
    has_bystanders_ = true;
    wind_down();
    if (failure.is_loss) set_deadline(kill_at_, kTimeAfterLoss);
  }

  /// Only a running Checkpointer hears it, so it is repeated, and does no harm at any other time.
  void ask_for_resize() {
    if (Clock::now() < ask_again_at_) return;
    send(detail::kResizeSignal);
    ask_again_at_ = Clock::now() + std::chrono::milliseconds(200);
  }

  void wind_down() {
    set_deadline(terminate_at_, kTimeToEnd);
    set_deadline(kill_at_, kTimeToEnd + kTimeToTerminate);
  }

  void enforce_deadlines() {
    const auto now = Clock::now();
    const int signal = now >= kill_at_ ? SIGKILL : now >= terminate_at_ ? SIGTERM : 0;
    if (signal == 0 || running_ranks().empty()) return;
    if (!std::exchange(has_intervened_, true))
      say(concat("ending ", detail::name_ranks(running_ranks()), ", still running"));
    fault_ = std::max(fault_, Fault::Froze);
    if (!culprit_status_) culprit_status_ = has_bystanders_ ? kExitFailure : status_if_killed_;
    (signal == SIGKILL ? kill_at_ : terminate_at_) = Clock::time_point::max();
    send(signal);
    send(SIGCONT);
  }

  const Options& options_;
  const Placement& placement_;
  OtherNodes& others_;
  SignalQueue signals_;
  Guardian guardian_;  ///< If `start` throws, it kills the ranks started so far.
  std::vector<pid_t> earlier_children_ = own_children();
  std::vector<Rank> ranks_;

  Clock::time_point terminate_at_ = Clock::time_point::max();
  Clock::time_point kill_at_ = Clock::time_point::max();
  Clock::time_point ask_again_at_;
  std::optional<int> culprit_status_;
  int calm_status_ = kExitSuccess;
  int status_if_killed_ = kExitFailure;
  Fault fault_ = Fault::None;
  bool has_progressed_ = false;
  bool has_bystanders_ = false;
  bool is_final_ = false;
  bool has_intervened_ = false;
  bool interrupted_ = false;
  bool asked_to_stop_ = false;
};

}  // namespace

Ending supervise(const Options& options, const Placement& placement, OtherNodes& others, const Attempt& attempt) {
  Supervisor supervisor(options, placement, others);
  try {
    supervisor.start(attempt);
  } catch (const Error& error) {
    supervisor.announce_own(error.what(), /*is_final=*/true);
    throw;
  }
  return supervisor.wait();
}

}  // namespace lockstep::launch
