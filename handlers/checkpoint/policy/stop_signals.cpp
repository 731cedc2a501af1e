#include <lockstep/handlers/checkpoint/policy/stop_signals.h>

#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <ctime>
#include <mutex>

#include <lockstep/distributed/startup/resize_signal.h>

namespace lockstep::detail {
namespace {

constexpr std::array kSignals{SIGTERM, SIGINT, SIGUSR1, kResizeSignal};

std::atomic<bool> any_received = false;
std::atomic<int64_t> first_interrupt_milliseconds = 0;

std::mutex installation;
int users = 0;
size_t handled_signals = 0;
std::array<struct sigaction, kSignals.size()> previous_actions;

void note(int signal) {
  if (signal == SIGINT) {
    // One sent to all of a job's processes arrives twice, directly and through the launcher.
    constexpr int64_t kEchoMilliseconds = 200;
    timespec time{};
    clock_gettime(CLOCK_MONOTONIC, &time);
    const int64_t now = time.tv_sec * 1000 + time.tv_nsec / 1'000'000;
    int64_t first = 0;
    if (!first_interrupt_milliseconds.compare_exchange_strong(first, now) && now - first > kEchoMilliseconds)
      _exit(128 + SIGINT);
  }
  any_received = true;
}

}  // namespace

StopSignals::StopSignals(bool is_elastic) {
  const std::scoped_lock lock(installation);
  if (users++ > 0) return;
  any_received = false;
  first_interrupt_milliseconds = 0;
  struct sigaction action{};
  action.sa_handler = note;
  action.sa_flags = SA_RESTART;
  handled_signals = kSignals.size() - (is_elastic ? 0 : 1);
  for (size_t i = 0; i < handled_signals; ++i) sigaction(kSignals[i], &action, &previous_actions[i]);
}

StopSignals::~StopSignals() {
  const std::scoped_lock lock(installation);
  if (--users > 0) return;
  for (size_t i = 0; i < handled_signals; ++i) sigaction(kSignals[i], &previous_actions[i], nullptr);
}

bool StopSignals::received() {
  return any_received;
}

}  // namespace lockstep::detail
