#include <lockstep/distributed/startup/threads.h>

#include <unistd.h>

#include <filesystem>
#include <ranges>
#include <set>

#include <ATen/Parallel.h>

#include <lockstep/core/environment.h>
#include <lockstep/core/log.h>
#include <lockstep/distributed/startup/cores.h>

namespace lockstep::detail {
namespace {

/// Those of the ranks on this one's machine, its own first.
CoresByRank cores_on_machine(const LaunchInfo& launch, const Meeting& meeting, const CoresByRank& cores) {
  CoresByRank on_machine{cores[launch.rank]};
  for (const int rank : std::views::keys(meeting.cpus_on_machine())) {
    if (rank != launch.rank) on_machine.push_back(cores[rank]);
  }
  return on_machine;
}

std::optional<double> own_quota(const LaunchInfo& launch, const Meeting& meeting) {
  std::optional<double> quota = cpu_quota();
  if (quota) *quota /= static_cast<double>(meeting.layout().neighbours_of(launch.rank).size());
  return quota;
}

}  // namespace

CoresByRank cores_at_start(const Meeting& meeting) {
  CoresByRank cores(meeting.layout().node_of_rank.size());
  for (const auto& [rank, cpus] : meeting.cpus_on_machine()) {
    const auto own = std::views::keys(cpus);
    cores[rank].assign(own.begin(), own.end());
  }
  return cores;
}

CpusByCore cpus_of_node(const LaunchInfo& launch, const Meeting& meeting) {
  CpusByCore cpus;
  for (const int rank : meeting.layout().neighbours_of(launch.rank)) add_cpus(cpus, meeting.cpus_on_machine().at(rank));
  return cpus;
}

CoresByRank bind_near_gpus(const LaunchInfo& launch, const Meeting& meeting, const std::vector<int>& numa_nodes) {
  CoresByRank cores = cores_at_start(meeting);
  if (numa_nodes.empty() || launch.launcher != Launcher::Lockstep || process_variable("LOCKSTEP_BIND") != "cores") {
    return cores;
  }
  const std::vector<int> neighbours = meeting.layout().neighbours_of(launch.rank);
  const CpusByCore cpus_of_core = cpus_of_node(launch, meeting);
  std::map<int, int> node_of_core;
  for (const int node : std::set(numa_nodes.begin(), numa_nodes.end())) {
    for (const auto& [core, cpus] : cpus_of_core) {
      std::error_code unknown;
      if (std::filesystem::exists(concat("/sys/devices/system/cpu/cpu", core, "/node", node), unknown))
        node_of_core[core] = node;
    }
  }
  const CoresByRank shares = cores_near_gpus(node_of_core, numa_nodes);
  if (shares.empty()) return cores;
  // Where the GPUs crowd on few nodes, the cores that would stay idle are worth more than being near.
  for (size_t local_rank = 0; local_rank < shares.size(); ++local_rank) {
    if (4 * shares[local_rank].size() < 3 * cores[neighbours[local_rank]].size()) return cores;
  }
  for (size_t local_rank = 0; local_rank < shares.size(); ++local_rank)
    cores[neighbours[local_rank]] = shares[local_rank];
  std::vector<int> cpus;
  for (const int core : cores[launch.rank]) std::ranges::copy(cpus_of_core.at(core), std::back_inserter(cpus));
  bind_to(cpus);
  return cores;
}

double own_core_share(const LaunchInfo& launch, const Meeting& meeting, const CoresByRank& cores) {
  return core_share(cores_on_machine(launch, meeting, cores), 0, own_quota(launch, meeting));
}

void set_thread_count(const LaunchInfo& launch, const Meeting& meeting, const CoresByRank& cores, c10::Device device) {
  const int threads = threads_for(own_core_share(launch, meeting, cores));
  if (const auto chosen = process_variable("OMP_NUM_THREADS")) {
    if (launch.launcher == Launcher::Torchrun && chosen == "1" && threads > 1 && device.is_cpu() && launch.rank == 0) {
      log::warning("OMP_NUM_THREADS is 1, as torchrun sets it, so this rank uses 1 of its ", threads,
                   " cores. Start torchrun with OMP_NUM_THREADS=", threads);
    }
    return;
  }
  at::set_num_threads(threads);
  if (launch.launcher == Launcher::Mpirun && launch.rank == 0) {
    // mpirun itself is not bound, so its cores are those that the job could have.
    const CoresByRank offered(cores_on_machine(launch, meeting, cores).size(), usable_cores(getppid()));
    const int unbound = threads_for(core_share(offered, 0, own_quota(launch, meeting)));
    if (unbound > threads) {
      log::warning("mpirun has bound this rank to ", threads, threads == 1 ? " core" : " cores", " of the ", unbound,
                   " that it could use. Add '--map-by slot:PE=", unbound, "' or '--bind-to none' to mpirun's flags");
    }
  }
}

}  // namespace lockstep::detail
