#include <lockstep/launch/signal_queue.h>

#include <sys/signalfd.h>
#include <unistd.h>

#include <lockstep/core/error.h>
#include <lockstep/distributed/startup/progress.h>

namespace lockstep::launch {

SignalQueue::SignalQueue() {
  sigset_t handled;
  sigemptyset(&handled);
  for (const int signal : {SIGCHLD, SIGINT, SIGTERM, SIGQUIT, SIGUSR1, SIGUSR2, SIGTSTP, detail::kProgressSignal})
    sigaddset(&handled, signal);
  // Under nohup it is ignored, and a blocked signal would be queued all the same.
  if (struct sigaction hangup{}; sigaction(SIGHUP, nullptr, &hangup) == 0 && hangup.sa_handler != SIG_IGN)
    sigaddset(&handled, SIGHUP);
  static_cast<void>(std::signal(SIGCHLD, SIG_DFL));
  sigprocmask(SIG_BLOCK, &handled, &previous_);
  queue_ = detail::Descriptor(signalfd(-1, &handled, SFD_CLOEXEC | SFD_NONBLOCK));
  if (!queue_) detail::fail_with_errno("cannot receive signals");
}

int SignalQueue::take() const {
  signalfd_siginfo info{};
  return read(queue_.get(), &info, sizeof(info)) == sizeof(info) ? static_cast<int>(info.ssi_signo) : 0;
}

int SignalQueue::take_stop() const {
  while (const int signal = take()) {
    if (signal == SIGTSTP) static_cast<void>(raise(SIGSTOP));
    if (signal != SIGTSTP && signal != SIGCHLD && signal != SIGUSR2 && signal != detail::kProgressSignal) return signal;
  }
  return 0;
}

}  // namespace lockstep::launch
