#include <lockstep/launch/local_ranks.h>

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include <lockstep/core/environment.h>
#include <lockstep/distributed/backends/buffer.h>
#include <lockstep/distributed/startup/cores.h>
#include <lockstep/distributed/startup/progress.h>
#include <lockstep/distributed/startup/sockets.h>
#include <lockstep/launch/output.h>
#include <lockstep/launch/signal_queue.h>

namespace lockstep::launch {

using detail::concat;
using detail::Descriptor;

namespace {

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

std::map<std::string, std::string> variables_for(const Options& options, const Placement& placement, int local_rank,
                                                 bool is_bound) {
  std::map<std::string, std::string> variables{{"RANK", concat(placement.first_rank + local_rank)},
                                               {"WORLD_SIZE", concat(placement.world_size)},
                                               {"LOCAL_RANK", concat(local_rank)},
                                               {"LOCAL_WORLD_SIZE", concat(options.ranks)},
                                               {"GROUP_RANK", concat(placement.node_rank)},
                                               {"MASTER_ADDR", placement.master_address(options)},
                                               {"MASTER_PORT", concat(placement.store_port)},
                                               {"LOCKSTEP_BIND", is_bound ? "cores" : "none"},
                                               {"LOCKSTEP_ELASTIC", options.is_elastic() ? "1" : "0"},
                                               {"LOCKSTEP_JOB_ID", placement.attempt.job_id},
                                               {"LOCKSTEP_RESTART_COUNT", concat(placement.attempt.number)},
                                               {detail::kLauncherVariable, concat(getpid())}};
  // A program may record its environment, which must not give away what admits to all of a user's jobs.
  if (options.secret) variables[detail::kSecretVariable] = options.secret->sign("ranks");
  // Open MPI may load UCX, which then spends a third of a second hooking the allocator for the sake of a network.
  if (options.nodes == 1 && !detail::process_variable("UCX_MEM_EVENTS")) variables["UCX_MEM_EVENTS"] = "no";
  return variables;
}

}  // namespace

LocalRanks::LocalRanks(const Options& options, const Placement& placement) {
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  const std::vector<std::vector<int>> cpus = divide_cpus(options);
  for (int local_rank = 0; local_rank < options.ranks; ++local_rank) {
    const int number = placement.first_rank + local_rank;
    const auto log = open_log(options.log_folder, number);
    Rank& rank = ranks_.emplace_back(Rank{number, 0, Relay(STDOUT_FILENO, log), Relay(STDERR_FILENO, log)});
    rank.process = spawn({.command = options.command,
                          .variables = variables_for(options, placement, local_rank, !cpus[local_rank].empty()),
                          .cpus = cpus[local_rank],
                          .reads_input = number == 0,
                          .output = rank.output.take_writing_end(),
                          .errors = rank.errors.take_writing_end()});
    guardian_.watch(rank.process);
  }
}

std::vector<int> LocalRanks::running() const {
  std::vector<int> numbers;
  for (const Rank& rank : ranks_) {
    if (rank.process != 0) numbers.push_back(rank.number);
  }
  return numbers;
}

void LocalRanks::send(int signal) const {
  for (const Rank& rank : ranks_) {
    if (rank.process != 0) kill(-rank.process, signal);
  }
}

void LocalRanks::relay_output(int descriptor) {
  constexpr size_t kLongestQueue = size_t{1} << 20U;
  const size_t queued = write_queued();
  std::vector<int> descriptors{descriptor};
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

std::optional<LocalRanks::Exit> LocalRanks::reap() {
  // Looking before reaping keeps the process's number, and so its group's, from being reused before the kill.
  for (siginfo_t info{}; waitid(P_ALL, 0, &info, WEXITED | WNOHANG | WNOWAIT) == 0 && info.si_pid != 0; info = {}) {
    const auto rank = std::ranges::find(ranks_, info.si_pid, &Rank::process);
    if (rank != ranks_.end()) {
      kill(-rank->process, SIGKILL);
      guardian_.forget(std::exchange(rank->process, 0));
    }
    waitpid(info.si_pid, nullptr, 0);
    if (rank == ranks_.end()) continue;
    rank->output.drain();
    rank->errors.drain();
    const int code = info.si_status;
    if (info.si_code == CLD_EXITED) return Exit{code, concat("rank ", rank->number, " exited with status ", code)};
    return Exit{
        kSignalStatusBase + code,
        concat("rank ", rank->number, " was killed by signal ", code, " (", strsignal(code), ')',
               code == SIGBUS ? ", as happens when a file of frozen weights or of mapped data is overwritten" : "")};
  }
  return std::nullopt;
}

}  // namespace lockstep::launch
