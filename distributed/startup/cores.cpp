#include <lockstep/distributed/startup/cores.h>

#include <sched.h>

#include <algorithm>
#include <array>
#include <fstream>

#include <lockstep/core/file.h>
#include <lockstep/core/text.h>

namespace lockstep::detail {
namespace {

namespace fs = std::filesystem;

std::optional<double> quota_in(const fs::path& group) {
  std::vector<std::string> fields = split(first_line_of(group / "cpu.max"), ' ');
  if (fields.size() != 2)
    fields = {first_line_of(group / "cpu.cfs_quota_us"), first_line_of(group / "cpu.cfs_period_us")};
  const int64_t quota = parse_integer(fields[0]).value_or(0);
  const int64_t period = parse_integer(fields[1]).value_or(0);
  if (quota <= 0 || period <= 0) return std::nullopt;
  return static_cast<double>(quota) / static_cast<double>(period);
}

}  // namespace

std::map<int, std::vector<int>> cpus_by_core(pid_t process) {
  std::array<cpu_set_t, 8> mask{};  // One set holds only 1,024 CPUs.
  std::map<int, std::vector<int>> cores;
  if (sched_getaffinity(process, sizeof(mask), mask.data()) != 0) return cores;
  for (int cpu = 0; cpu < static_cast<int>(mask.size()) * CPU_SETSIZE; ++cpu) {
    if (!CPU_ISSET_S(cpu, sizeof(mask), mask.data())) continue;
    const auto siblings = first_line_of(concat("/sys/devices/system/cpu/cpu", cpu, "/topology/thread_siblings_list"));
    const auto first = parse_integer(siblings.substr(0, siblings.find_first_of(",-")));
    cores[static_cast<int>(first.value_or(cpu))].push_back(cpu);
  }
  return cores;
}

std::vector<int> usable_cores(pid_t process) {
  std::vector<int> cores;
  for (const auto& [core, cpus] : cpus_by_core(process)) cores.push_back(core);
  return cores;
}

void add_cpus(std::map<int, std::vector<int>>& cores, const std::map<int, std::vector<int>>& more) {
  for (const auto& [core, cpus] : more) {
    std::vector<int> both;
    std::ranges::set_union(cores[core], cpus, std::back_inserter(both));
    cores[core] = std::move(both);
  }
}

std::vector<int> cpus_of(const std::map<int, std::vector<int>>& cores) {
  std::vector<int> cpus;
  for (const auto& [core, own] : cores) cpus.insert(cpus.end(), own.begin(), own.end());
  return cpus;
}

void bind_thread(pid_t thread, const std::vector<int>& cpus) {
  std::array<cpu_set_t, 8> mask{};
  for (const int cpu : cpus) CPU_SET_S(cpu, sizeof(mask), mask.data());
  sched_setaffinity(thread, sizeof(mask), mask.data());
}

void bind_to(const std::vector<int>& cpus) {
  bind_thread(0, cpus);
  std::error_code error;
  for (const auto& thread : fs::directory_iterator("/proc/self/task", error))
    bind_thread(static_cast<pid_t>(parse_integer(thread.path().filename().string()).value_or(0)), cpus);
}

std::vector<std::vector<int>> cores_near_gpus(const std::map<int, int>& numa_node_of_core,
                                              const std::vector<int>& numa_node_of_gpu) {
  std::vector<std::vector<int>> shares;
  std::map<int, ptrdiff_t> served;
  for (const int node : numa_node_of_gpu) {
    std::vector<int> near;
    for (const auto& [core, its_node] : numa_node_of_core) {
      if (its_node == node) near.push_back(core);
    }
    const ptrdiff_t ranks = std::ranges::count(numa_node_of_gpu, node);
    if (std::ssize(near) < ranks) return {};
    const ptrdiff_t place = served[node]++;
    shares.emplace_back(near.begin() + place * std::ssize(near) / ranks,
                        near.begin() + (place + 1) * std::ssize(near) / ranks);
  }
  return shares;
}

std::optional<double> cpu_quota(const fs::path& root) {
  std::optional<double> least;
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const std::vector<std::string> fields = split(line, ':');
    if (fields.size() < 3) continue;
    const std::vector<std::string> controllers = split(fields[1], ',');
    if (!fields[1].empty() && std::ranges::count(controllers, "cpu") == 0) continue;
    // A limit may sit on any ancestor, and in a container the mount's root is the group itself.
    for (fs::path group = fs::path(fields[2]).relative_path();; group = group.parent_path()) {
      const auto quota = quota_in(root / "sys/fs/cgroup" / fields[1] / group);
      if (quota && (!least || quota < least)) least = quota;
      if (group.empty()) break;
    }
  }
  return least;
}

double core_share(const std::vector<std::vector<int>>& cores_by_rank, int index, std::optional<double> quota) {
  std::map<int, int> users;
  for (const auto& cores : cores_by_rank) {
    for (const int core : cores) ++users[core];
  }
  double share = 0;
  for (const int core : cores_by_rank.at(index)) share += 1.0 / users[core];
  return std::min(share, quota.value_or(share));
}

int threads_for(double share) {
  constexpr double kRoundingSlack = 1e-6;  // Thirds of cores must add up to whole ones.
  return std::max(1, static_cast<int>(share + kRoundingSlack));
}

}  // namespace lockstep::detail
