#pragma once

#include <sys/types.h>

#include <filesystem>
#include <map>
#include <optional>
#include <vector>

namespace lockstep::detail {

/// The logical CPUs on which a process (0 is this one) may run, grouped by physical core. A core goes by the number
/// of its first logical CPU.
std::map<int, std::vector<int>> cpus_by_core(pid_t process = 0);

std::vector<int> usable_cores(pid_t process = 0);

/// Ranks can have different CPUs of one core, so `cores` gains those too.
void add_cpus(std::map<int, std::vector<int>>& cores, const std::map<int, std::vector<int>>& more);

/// The logical CPUs of all these cores.
std::vector<int> cpus_of(const std::map<int, std::vector<int>>& cores);

/// Keeps a thread (0 is this one) on these logical CPUs, if it may. The threads that it starts inherit them.
void bind_thread(pid_t thread, const std::vector<int>& cpus);

/// The same for all threads of this process.
void bind_to(const std::vector<int>& cpus);

/// An even share of the cores of its GPU's NUMA node for each rank of a node. Empty if a rank would get none.
std::vector<std::vector<int>> cores_near_gpus(const std::map<int, int>& numa_node_of_core,
                                              const std::vector<int>& numa_node_of_gpu);

/// How many cores' worth of time this process's control group allows, if it is limited. `root` stands for "/".
std::optional<double> cpu_quota(const std::filesystem::path& root = "/");

/// The cores that fall to the rank at `index`, given those that each rank on its machine may use. A core that several
/// may use is divided among them. `quota` is the rank's own part of its control group's.
double core_share(const std::vector<std::vector<int>>& cores_by_rank, int index, std::optional<double> quota);

/// The compute threads for a share of cores: its whole part, and at least 1.
int threads_for(double share);

}  // namespace lockstep::detail
