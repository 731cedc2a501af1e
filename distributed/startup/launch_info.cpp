#include <lockstep/distributed/startup/launch_info.h>

#include <lockstep/core/error.h>
#include <lockstep/distributed/startup/secret.h>
#include <lockstep/distributed/startup/slurm_hosts.h>

namespace lockstep::detail {
namespace {

constexpr int kMaxPort = 65535;

struct Place {
  int rank;
  int size;
  std::string variables;
};

std::optional<Place> read_place(const Environment& environment, const std::string& rank_name,
                                const std::string& size_name) {
  const auto rank = environment.integer(rank_name, 0);
  const auto size = environment.integer(size_name, 1);
  if (!rank && !size) return std::nullopt;
  if (!rank || !size) {
    fail("the environment variable ", rank ? rank_name : size_name, " is set, but ", rank ? size_name : rank_name,
         " is not. Set both or neither");
  }
  const std::string variables = concat(rank_name, '=', *rank, " and ", size_name, '=', *size);
  if (*rank >= *size) fail("the environment variables ", variables, " contradict each other: ranks count from 0");
  return Place{*rank, *size, variables};
}

/// An mpiexec that starts its proxies through srun leaves their step's variables to its ranks. But srun's own plug-in
/// sets PMI's too, for this step or an outer one. It alone sets PMI_JOBID, and Hydra alone MPI_LOCALNRANKS.
std::optional<Place> read_pmi_place_in_step(const Environment& environment, const Place& task) {
  const bool is_slurms = environment.text("PMI_JOBID") && !environment.text("MPI_LOCALNRANKS");
  if (is_slurms || !environment.text("PMI_SIZE")) return std::nullopt;
  auto place = read_place(environment, "PMI_RANK", "PMI_SIZE");
  return place && place->rank == task.rank && place->size == task.size ? std::nullopt : place;
}

/// With `has_rank`, a wrapper may have copied another MPI's place to RANK, so that the job joins without that MPI.
std::optional<Place> read_mpi_place(const Environment& environment, const std::optional<Place>& task, bool has_rank) {
  auto place = read_place(environment, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE");
  if (!place && !task) place = read_place(environment, "PMI_RANK", "PMI_SIZE");
  if (place || has_rank) return place;
  place = read_place(environment, "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE");
  return !place && task ? read_pmi_place_in_step(environment, *task) : place;
}

/// For a process with no place. Such variables give too little to join by, and it must not train alone.
void refuse_unknown_launchers(const Environment& environment) {
  const auto refuse = [&](const char* name) {
    fail("the environment variable ", name, " is ", quote(environment.text(name).value_or("")),
         ", so this process is one of several, but nothing says how to join them. Start it with 'lockstep launch', or "
         "set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT. To train alone, set RANK=0 and WORLD_SIZE=1");
  };
  const auto check_rank = [&](const char* name) {
    if (parse_integer(environment.text(name).value_or("")) > 0) refuse(name);
  };
  for (const char* name : kForeignRankVariables) check_rank(name);
  check_rank("LOCAL_RANK");
  for (const char* count : {"PET_NNODES", "FLUX_JOB_SIZE", "MPI_LOCALNRANKS", "PALS_LOCAL_SIZE", "LOCAL_WORLD_SIZE"}) {
    if (parse_integer(split(environment.text(count).value_or("1"), ':').back()) > 1) refuse(count);
  }
}

LaunchInfo detect_place(const Environment& environment) {
  const auto at = [](Launcher launcher, const Place& place) { return LaunchInfo{launcher, place.rank, place.size}; };

  const bool has_rank = environment.text("RANK").has_value();
  const auto plain = has_rank ? read_place(environment, "RANK", "WORLD_SIZE") : std::nullopt;
  if (plain && environment.text("LOCKSTEP_RESTART_COUNT")) return at(Launcher::Lockstep, *plain);
  if (plain && environment.text("TORCHELASTIC_RUN_ID")) return at(Launcher::Torchrun, *plain);

  // A batch script has SLURM_PROCID too. Only a step that srun started has the step's variables.
  const auto task = environment.text("SLURM_STEP_NUM_TASKS")
                        ? read_place(environment, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
                        : std::nullopt;
  const auto mpi = read_mpi_place(environment, task, has_rank);
  if (mpi && plain && (mpi->rank != plain->rank || mpi->size != plain->size)) {
    fail("mpirun set ", mpi->variables, ", which contradict ", plain->variables, ". Unset RANK and WORLD_SIZE");
  }
  if (plain && !mpi) return at(Launcher::Variables, *plain);

  // Scripts written for PyTorch export WORLD_SIZE, and leave the rank to the launcher.
  const std::optional<Place>& given = mpi ? mpi : task;
  const auto size = environment.integer("WORLD_SIZE", 1);
  if (size && !given) fail("the environment variable WORLD_SIZE is set, but RANK is not. Set both or neither");
  if (size && *size != given->size) {
    fail("the launcher set ", given->variables, ", which contradict WORLD_SIZE=", *size,
         ". Start a task for each rank, or have each task run 'lockstep launch'");
  }
  if (!given || given->size == 1) refuse_unknown_launchers(environment);
  return given ? at(mpi ? Launcher::Mpirun : Launcher::Srun, *given) : LaunchInfo{};
}

void default_master_from_slurm(const Environment& environment, LaunchInfo& info) {
  if (const auto nodes = environment.text("SLURM_STEP_NODELIST"); nodes && info.master_address.empty()) {
    info.master_address = environment.integer("SLURM_STEP_NUM_NODES", 1) == 1 ? "127.0.0.1" : first_slurm_host(*nodes);
  }
  if (info.master_port == 0) {
    // Steps that share a node need different ports, and these lie below the range that the kernel hands out.
    const auto number = [&](const char* name) {
      return parse_integer(environment.text(name).value_or("")).value_or(0);
    };
    const auto step = static_cast<uint64_t>(number("SLURM_JOB_ID")) * 97 + number("SLURM_STEP_ID");
    info.master_port = 20000 + static_cast<int>(step % 12000);
  }
}

}  // namespace

std::string_view to_string(Launcher launcher) {
  return std::array{"none", "lockstep launch", "torchrun", "mpirun", "srun", "environment variables", "an MPI program"}
      .at(static_cast<size_t>(launcher));
}

LaunchInfo detect_launch(const Environment& environment) {
  LaunchInfo info = detect_place(environment);
  if (info.launcher == Launcher::Lockstep) {
    info.attempt = environment.integer("LOCKSTEP_RESTART_COUNT", 0).value_or(0);
    info.job_id = environment.text("LOCKSTEP_JOB_ID").value_or("");
    info.is_elastic = environment.text("LOCKSTEP_ELASTIC") == "1";
  } else if (info.launcher == Launcher::Torchrun) {
    info.attempt = environment.integer("TORCHELASTIC_RESTART_COUNT", 0).value_or(0);
    info.job_id = environment.text("TORCHELASTIC_RUN_ID").value_or("");
    info.launcher_serves_store = environment.text("TORCHELASTIC_USE_AGENT_STORE") == "True";
  }
  if (info.size == 1) return info;

  static_cast<void>(Secret::given(environment));
  info.master_address = environment.text("MASTER_ADDR").value_or("");
  info.master_port = environment.integer("MASTER_PORT", 1, kMaxPort).value_or(0);
  if (info.launcher == Launcher::Srun) default_master_from_slurm(environment, info);
  if (info.launcher != Launcher::Mpirun && (info.master_address.empty() || info.master_port == 0)) {
    fail("this is rank ", info.rank, " of ", info.size, ", but the environment variable ",
         info.master_address.empty() ? "MASTER_ADDR" : "MASTER_PORT",
         " is not set. Set it, or start the program with 'lockstep launch'");
  }
  return info;
}

}  // namespace lockstep::detail
