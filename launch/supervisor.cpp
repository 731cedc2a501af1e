#include <lockstep/launch/supervisor.h>

#include <algorithm>

#include <lockstep/distributed/startup/progress.h>
#include <lockstep/distributed/startup/resize_signal.h>
#include <lockstep/launch/local_ranks.h>
#include <lockstep/launch/output.h>

namespace lockstep::launch {
namespace {

constexpr int kExitCannotRun = 127;  // As a shell's.

/// After a failure, the other ranks have this long to say why and end by themselves. SIGTERM follows, then SIGKILL.
constexpr Seconds kTimeToEnd{3};
constexpr Seconds kTimeToTerminate{2};

/// The cause is known then, and the ranks may be waiting for one that is frozen.
constexpr Seconds kTimeAfterLoss{1};

class Supervisor {
 public:
  Supervisor(const Options& options, const Placement& placement, OtherNodes& others)
      : options_(options), placement_(placement), others_(others) {}

  Ending run(const SignalQueue& signals) {
    try {
      ranks_.emplace(options_, placement_);
    } catch (const Error& error) {
      report(error.what());
      const bool cannot_run = dynamic_cast<const CannotRun*>(&error) != nullptr;
      return {.status = cannot_run ? kExitCannotRun : kExitFailure, .is_final = true};
    }
    while (!ranks_->running().empty()) {
      ranks_->relay_output(signals.descriptor());
      while (const int signal = signals.take()) handle(signal);
      while (const auto exit = ranks_->reap()) note_exit(*exit);
      if (const auto failure = others_.failure_elsewhere()) note_failure_elsewhere(*failure);
      if (others_.wants_resize()) ask_for_resize();
      enforce_deadlines();
    }
    if (!culprit_status_ && has_bystanders_) say("the ranks here ended because of a failure elsewhere in the job");
    const int status = ending_.status = culprit_status_.value_or(has_bystanders_ ? kExitFailure : ending_.status);
    ending_.is_final = status == kExitUsage || (!is_failure(status) && !options_.rules.outlasts_changes);
    return ending_;
  }

 private:
  using Clock = std::chrono::steady_clock;

  static void set_deadline(Clock::time_point& deadline, Seconds from_now) {
    deadline = std::min(deadline, Clock::now() + std::chrono::duration_cast<Clock::duration>(from_now));
  }

  void report(const std::string& failure) {
    say(failure);
    others_.announce({detail::concat("on node ", placement_.node_rank, ", ", failure)});
  }

  void handle(int signal) {
    ending_.has_progressed = ending_.has_progressed || signal == detail::kProgressSignal;
    if (signal == SIGCHLD || signal == detail::kProgressSignal) return;
    if (signal == SIGTSTP) {
      ranks_->send(SIGSTOP);
      static_cast<void>(raise(SIGSTOP));
      ranks_->send(SIGCONT);
      return;
    }
    if (signal == SIGINT && std::exchange(interrupted_, true)) {
      culprit_status_ = kSignalStatusBase + SIGINT;
      set_deadline(kill_at_, Seconds(0));
      return;
    }
    ranks_->send(signal);
    if (signal == SIGUSR1 || signal == SIGUSR2) return;  // The program may have its own use for these, and go on.
    if (signal == SIGINT) say("stopping the ranks. Press Ctrl-C again to end them at once");
    ending_.was_asked_to_stop = true;
    others_.announce_leaving();
    status_if_killed_ = kSignalStatusBase + signal;
    set_deadline(kill_at_, Seconds(options_.stop_timeout));
  }

  void note_exit(const LocalRanks::Exit& exit) {
    if (exit.status == kExitSuccess || has_intervened_) return;
    if (exit.status == kExitStopped) {
      ending_.status = kExitStopped;
      set_deadline(kill_at_, Seconds(options_.stop_timeout));
      return;
    }
    wind_down();
    if (exit.status == kExitBystander) {
      has_bystanders_ = true;
      return;
    }
    ending_.fault = std::max(ending_.fault, exit.status == kExitFailure ? Fault::Threw : Fault::Crashed);
    if (culprit_status_) return;
    culprit_status_ = exit.status;
    report(exit.report);
  }

  void note_failure_elsewhere(const Failure& failure) {
    say(failure.report);
    has_bystanders_ = true;
    wind_down();
    if (failure.is_loss) set_deadline(kill_at_, kTimeAfterLoss);
  }

  /// Only a running Checkpointer hears it, so it is repeated, and does no harm at any other time.
  void ask_for_resize() {
    if (Clock::now() < ask_again_at_ || ranks_->running().empty()) return;
    ranks_->send(detail::kResizeSignal);
    ending_.has_asked_for_resize = true;
    ask_again_at_ = Clock::now() + std::chrono::milliseconds(200);
  }

  void wind_down() {
    set_deadline(terminate_at_, kTimeToEnd);
    set_deadline(kill_at_, kTimeToEnd + kTimeToTerminate);
  }

  void enforce_deadlines() {
    const auto now = Clock::now();
    const int signal = now >= kill_at_ ? SIGKILL : now >= terminate_at_ ? SIGTERM : 0;
    if (signal == 0 || ranks_->running().empty()) return;
    if (!std::exchange(has_intervened_, true))
      say(detail::concat("ending ", detail::name_ranks(ranks_->running()), ", still running"));
    ending_.fault = std::max(ending_.fault, Fault::Froze);
    if (!culprit_status_) culprit_status_ = has_bystanders_ ? kExitFailure : status_if_killed_;
    (signal == SIGKILL ? kill_at_ : terminate_at_) = Clock::time_point::max();
    ranks_->send(signal);
    ranks_->send(SIGCONT);
  }

  const Options& options_;
  const Placement& placement_;
  OtherNodes& others_;
  std::optional<LocalRanks> ranks_;
  Ending ending_;
  Clock::time_point terminate_at_ = Clock::time_point::max();
  Clock::time_point kill_at_ = Clock::time_point::max();
  Clock::time_point ask_again_at_;
  std::optional<int> culprit_status_;
  int status_if_killed_ = kExitFailure;
  bool has_bystanders_ = false;
  bool has_intervened_ = false;
  bool interrupted_ = false;
};

}  // namespace

Ending supervise(const Options& options, const Placement& placement, const SignalQueue& signals, OtherNodes& others) {
  return Supervisor(options, placement, others).run(signals);
}

}  // namespace lockstep::launch
