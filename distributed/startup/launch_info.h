#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include <lockstep/core/environment.h>

namespace lockstep::detail {

struct MpiRanks;

enum class Launcher : uint8_t { None, Lockstep, Torchrun, Mpirun, Srun, Variables, Host };

std::string_view to_string(Launcher launcher);

/// Where launchers that Lockstep cannot join by put a process's rank. One above 0 shows that there are others.
inline constexpr std::array kForeignRankVariables{"PMIX_RANK", "PMI_ID", "PALS_RANKID", "ALPS_APP_PE",
                                                  "FLUX_TASK_RANK"};

/// What the launcher told this process.
struct LaunchInfo {
  Launcher launcher = Launcher::None;
  int rank = 0;
  int size = 1;
  std::string master_address;  ///< Empty when alone, and optional under `mpirun`.
  int master_port = 0;
  bool launcher_serves_store = false;
  std::string job_id;                      ///< The same in each attempt at one job.
  int attempt = 0;                         ///< How many times the launcher has restarted the job.
  std::shared_ptr<MpiRanks> hosted_ranks;  ///< Those that a host program has handed over.
  bool is_elastic = false;                 ///< Whether the launcher may restart it on other nodes.
};

/// Reads the launcher's variables. Of nested launchers, the innermost counts. Throws, naming the variables, if they
/// are malformed, incomplete or contradictory.
LaunchInfo detect_launch(const Environment& environment = {});

}  // namespace lockstep::detail
