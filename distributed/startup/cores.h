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

/// How many cores' worth of time this process's control group allows, if it is limited. `root` stands for "/".
std::optional<double> cpu_quota(const std::filesystem::path& root = "/");

/// The cores that fall to `local_rank`, given those that each rank of its node may use. A core that several may use
/// is divided among them, as is the quota.
double core_share(const std::vector<std::vector<int>>& cores_by_local_rank, int local_rank,
                  std::optional<double> quota);

/// The compute threads for a share of cores: its whole part, and at least 1.
int threads_for(double share);

}  // namespace lockstep::detail
