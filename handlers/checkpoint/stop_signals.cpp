#include <lockstep/handlers/checkpoint/stop_signals.h>

#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <mutex>

namespace lockstep::detail {
namespace {

constexpr std::array kSignals{SIGTERM, SIGINT, SIGUSR1};

std::atomic<bool> any_received = false;
std::atomic<bool> interrupted = false;

std::mutex installation;
int users = 0;
std::array<struct sigaction, kSignals.size()> previous_actions;

void note(int signal) {
  if (signal == SIGINT && interrupted.exchange(true)) _exit(128 + SIGINT);
  any_received = true;
}

}  // namespace

StopSignals::StopSignals() {
  const std::scoped_lock lock(installation);
  if (users++ > 0) return;
  any_received = false;
  interrupted = false;
  struct sigaction action{};
  action.sa_handler = note;
  action.sa_flags = SA_RESTART;
  for (size_t i = 0; i < kSignals.size(); ++i) sigaction(kSignals[i], &action, &previous_actions[i]);
}

StopSignals::~StopSignals() {
  const std::scoped_lock lock(installation);
  if (--users > 0) return;
  for (size_t i = 0; i < kSignals.size(); ++i) sigaction(kSignals[i], &previous_actions[i], nullptr);
}

bool StopSignals::received() {
  return any_received;
}

}  // namespace lockstep::detail
