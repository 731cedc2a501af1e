#include <unistd.h>

#include <csignal>
#include <random>

#include <lockstep/core/error.h>
#include <lockstep/core/exit_status.h>
#include <lockstep/distributed/startup/sockets.h>
#include <lockstep/launch/commands.h>
#include <lockstep/launch/nodes/job.h>
#include <lockstep/launch/output.h>
#include <lockstep/launch/signal_queue.h>

namespace lockstep::launch {
namespace {

/// A container's first process gets only the signals that it handles, so it could not be stopped while it looks for
/// node 0. After that, a SignalQueue takes these signals instead.
void end_on_signals_if_first_process() {
  if (getpid() != 1) return;
  for (const int signal : {SIGINT, SIGTERM, SIGQUIT})
    static_cast<void>(std::signal(signal, [](int received) { _exit(kSignalStatusBase + received); }));
}

}  // namespace

int launch(int argc, const char* const* argv) {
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
  return run_job(*options, {detail::concat(std::hex, random(), random())});
}

}  // namespace lockstep::launch
