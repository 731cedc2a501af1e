#include <lockstep/distributed/watchdog/lifeline.h>

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <csignal>
#include <cstdlib>
#include <ctime>
#include <filesystem>
#include <fstream>
#include <functional>
#include <mutex>
#include <thread>
#include <utility>

#include <lockstep/core/error.h>
#include <lockstep/core/exit_status.h>
#include <lockstep/core/log.h>
#include <lockstep/distributed/startup/processes.h>

namespace lockstep::detail {
namespace {

constexpr Seconds kLookPeriod{0.2};

/// A variable that `mpirun` has given this process, and that holds a rank.
std::optional<std::string> mark_of_mpirun() {
  for (const char* name : {"OMPI_COMM_WORLD_RANK", "MV2_COMM_WORLD_RANK", "PMI_RANK"}) {
    if (process_variable(name)) return name;
  }
  return std::nullopt;
}

/// The nearest ancestor that lacks the mark, since scripts may lie between.
std::optional<ProcessStatus> launcher_of(pid_t process, const std::string& mark) {
  std::optional<ProcessStatus> status = status_of(process);
  while (status && variable_of(status->id, mark)) status = status_of(status->parent);
  return status && status->id != process ? status : std::nullopt;
}

/// A timer that sends SIGCONT, and that a thread keeps putting off. Never destroyed, since it serves during exit.
class Waker {
 public:
  Waker() {
    sigevent event{};
    event.sigev_notify = SIGEV_SIGNAL;
    event.sigev_signo = SIGCONT;
    if (timer_create(CLOCK_MONOTONIC, &event, &timer_) != 0) return;
    has_timer_ = true;
    std::thread([this] {
      while (true) {
        std::this_thread::sleep_for(kLookPeriod);
        look();
      }
    }).detach();
  }

  /// A forked child has neither the timer nor the thread, which may have held the lock.
  void look() {
    if (getpid() != owner_) return;
    const std::scoped_lock lock(mutex_);
    if (has_timer_) put_off();
  }

  /// 0 is never.
  void set_patience(time_t seconds) {
    const std::scoped_lock lock(mutex_);
    patience_ = seconds;
    if (has_timer_) put_off();
  }

 private:
  void put_off() {
    itimerspec next{};
    next.it_value.tv_sec = patience_;
    itimerspec left{};
    timer_settime(timer_, 0, &next, &left);
    if (std::exchange(is_armed_, patience_ > 0) && left.it_value.tv_sec == 0 && left.it_value.tv_nsec == 0) {
      log::warning("this rank was frozen for the timeout after its job had ended, and has been woken to finish");
    }
  }

  std::mutex mutex_;
  pid_t owner_ = getpid();
  timer_t timer_{};
  bool has_timer_ = false;
  bool is_armed_ = false;
  time_t patience_ = 0;
};

/// Those through which Open MPI's ranks talk within a node. They lie in /dev/shm until MPI ends or `mpirun` removes
/// them. Each rank has mapped all, so the first to leave can remove those of ranks that then fail in other ways.
void remove_open_mpi_segments() {
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    const std::filesystem::path file = line.substr(std::min(line.find('/'), line.size()));
    const std::string name = file.filename();
    if (name.starts_with("sm_segment.") || name.starts_with("vader_segment.")) unlink(file.c_str());
  }
}

void after_launcher(const std::optional<std::string>& mark, const std::function<void()>& action) {
  const std::optional<ProcessStatus> launcher = mark ? launcher_of(getpid(), *mark) : std::nullopt;
  if (!launcher) return;
  std::thread([watched = *launcher, action] {
    while (!has_ended(watched)) std::this_thread::sleep_for(kLookPeriod);
    action();
  }).detach();
}

void end_with(const char* name, const std::optional<std::string>& mark) {
  after_launcher(mark, [name] {
    remove_open_mpi_segments();
    log::error("the ", name, " that started this rank has ended, so it ends too");
    std::_Exit(kExitFailure);
  });
}

}  // namespace

void end_with_launcher(const LaunchInfo& launch) {
  if (launch.launcher == Launcher::None || launch.launcher == Launcher::Host) return;
  static std::once_flag once;
  // One may have started the other, or `lockstep launch`, on each node.
  std::call_once(once, [] {
    end_with("mpirun", mark_of_mpirun());
    end_with("torchrun", "TORCHELASTIC_RUN_ID");
    // Intel's mpirun is a script that dies of any signal, while the mpiexec below it goes on. So there is time to save.
    after_launcher("I_MPI_MPIRUN", [] { kill(getpid(), SIGTERM); });
  });
}

void wake_if_frozen(std::optional<Seconds> patience) {
  static std::atomic<bool> has_begun = false;
  if (!patience && !has_begun) return;
  has_begun = true;
  static auto* const waker = new Waker;
  // A rank that has been woken may end before that thread's next look.
  [[maybe_unused]] static const int looks_at_exit = std::atexit([] { waker->look(); });
  constexpr double kLeastSeconds = 2;  // A busy machine can keep a thread waiting for a moment.
  waker->set_patience(patience ? static_cast<time_t>(std::ceil(std::max(patience->count(), kLeastSeconds))) : 0);
}

std::multimap<int, pid_t> frozen_neighbours(const LaunchInfo& launch) {
  const std::optional<std::string> mark = launch.launcher == Launcher::Mpirun ? mark_of_mpirun() : std::nullopt;
  const std::optional<ProcessStatus> own_launcher = mark ? launcher_of(getpid(), *mark) : std::nullopt;
  if (!mark || !own_launcher) return {};
  std::multimap<int, pid_t> ranks;
  for (const ProcessStatus& process : list_processes()) {
    if (process.state != 'T') continue;
    const auto rank = parse_integer(variable_of(process.id, *mark).value_or(""));
    const std::optional<ProcessStatus> launcher = launcher_of(process.id, *mark);
    if (rank && launcher && launcher->id == own_launcher->id) ranks.emplace(static_cast<int>(*rank), process.id);
  }
  return ranks;
}

}  // namespace lockstep::detail
