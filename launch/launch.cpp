#include <unistd.h>

#include <csignal>
#include <random>

#include <lockstep/core/exit_status.h>
#include <lockstep/distributed/startup/sockets.h>
#include <lockstep/launch/commands.h>
#include <lockstep/launch/elastic/elastic.h>
#include <lockstep/launch/node_meeting.h>
#include <lockstep/launch/output.h>
#include <lockstep/launch/process.h>
#include <lockstep/launch/supervisor.h>

namespace lockstep::launch {
namespace {

/// A container's first process gets only the signals that it handles, so it could not be stopped while it waits for the
/// other nodes. While ranks run, the supervisor takes these signals instead.
void end_on_signals_if_first_process() {
  if (getpid() != 1) return;
  for (const int signal : {SIGINT, SIGTERM, SIGQUIT})
    static_cast<void>(std::signal(signal, [](int received) { _exit(kSignalStatusBase + received); }));
}

int run_fixed_job(const Options& options, Attempt attempt) {
  for (std::optional<int> node_rank;;) {
    NodeMeeting meeting = meet_nodes(options, node_rank);
    node_rank = meeting.placement.node_rank;
    const Ending ending = supervise(options, meeting.placement, meeting, attempt);
    if (ending.status == kExitSuccess || ending.status == kExitStopped || ending.was_asked_to_stop || ending.is_final ||
        meeting.has_finished_node() || attempt.number == options.max_restarts) {
      return ending.status;
    }
    say(detail::concat("restarting the job (", ++attempt.number, " of ", options.max_restarts, ')'));
  }
}

}  // namespace

int launch(int argc, const char* const* argv) {
  constexpr int kExitCannotRun = 127;  // As a shell's.
  std::optional<Options> options;
  try {
    options = parse_options(argc, argv);
  } catch (const Error& error) {
    say(error.what());
    return kExitUsage;
  }
  if (!options) return kExitSuccess;

  end_on_signals_if_first_process();
  detail::raise_file_limit();
  detail::ignore_unless_handled(SIGPIPE);
  std::random_device random;
  const Attempt first{detail::concat(std::hex, random(), random())};
  try {
    return options->is_elastic() ? run_elastic_job(*options, first) : run_fixed_job(*options, first);
  } catch (const CannotRun& error) {
    say(error.what());
    return kExitCannotRun;
  }
}

}  // namespace lockstep::launch
