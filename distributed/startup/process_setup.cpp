#include <lockstep/distributed/startup/process_setup.h>

#include <malloc.h>
#include <sys/mman.h>
#include <unistd.h>

#include <ranges>
#include <set>

#include <ATen/Context.h>
#include <ATen/Parallel.h>

#include <lockstep/core/generators.h>
#include <lockstep/core/log.h>
#include <lockstep/core/random.h>
#include <lockstep/distributed/startup/cores.h>

namespace lockstep::detail {

CoresByRank settle_cores(const LaunchInfo& launch, const Meeting& meeting, const std::vector<int>& numa_nodes) {
  CoresByRank cores;
  for (const Introduction& introduction : meeting.introductions()) {
    const auto own = std::views::keys(introduction.cpus);
    cores.emplace_back(own.begin(), own.end());
  }
  if (numa_nodes.empty() || launch.launcher != Launcher::Lockstep || process_variable("LOCKSTEP_BIND") != "cores") {
    return cores;
  }
  const std::vector<int> neighbours = meeting.layout().neighbours_of(launch.rank);
  std::map<int, std::vector<int>> cpus_of_core;
  std::vector<int> gpu_nodes;
  for (const int rank : neighbours) {
    cpus_of_core.merge(std::map(meeting.introductions()[rank].cpus));
    gpu_nodes.push_back(numa_nodes[rank]);
  }
  std::map<int, int> node_of_core;
  for (const int node : std::set(gpu_nodes.begin(), gpu_nodes.end())) {
    for (const auto& [core, cpus] : cpus_of_core) {
      std::error_code unknown;
      if (std::filesystem::exists(concat("/sys/devices/system/cpu/cpu", core, "/node", node), unknown))
        node_of_core[core] = node;
    }
  }
  const CoresByRank shares = cores_near_gpus(node_of_core, gpu_nodes);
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

double set_thread_count(const LaunchInfo& launch, const Meeting& meeting, const CoresByRank& cores,
                        c10::Device device) {
  const std::vector<Introduction>& introductions = meeting.introductions();
  CoresByRank on_machine{cores[launch.rank]};
  for (int rank = 0; rank < launch.size; ++rank) {
    if (rank != launch.rank && introductions[rank].machine == introductions[launch.rank].machine)
      on_machine.push_back(cores[rank]);
  }
  std::optional<double> quota = cpu_quota();
  if (quota) *quota /= static_cast<double>(meeting.layout().neighbours_of(launch.rank).size());
  const double share = core_share(on_machine, 0, quota);
  const int threads = threads_for(share);

  if (const auto chosen = process_variable("OMP_NUM_THREADS")) {
    if (launch.launcher == Launcher::Torchrun && chosen == "1" && threads > 1 && device.is_cpu() && launch.rank == 0) {
      log::warning("OMP_NUM_THREADS is 1, as torchrun sets it, so this rank uses 1 of its ", threads,
                   " cores. Start torchrun with OMP_NUM_THREADS=", threads);
    }
    return share;
  }
  at::set_num_threads(threads);
  if (launch.launcher == Launcher::Mpirun && launch.rank == 0) {
    // mpirun itself is not bound, so its cores are those that the job could have.
    const int unbound = threads_for(core_share(std::vector(on_machine.size(), usable_cores(getppid())), 0, quota));
    if (unbound > threads) {
      log::warning("mpirun has bound this rank to ", threads, threads == 1 ? " core" : " cores", " of the ", unbound,
                   " that it could use. Add '--map-by slot:PE=", unbound, "' or '--bind-to none' to mpirun's flags");
    }
  }
  return share;
}

void configure_cuda_libraries(const WorldOptions& options) {
  if (options.cuda_tf32) {
    at::globalContext().setAllowTF32CuBLAS(*options.cuda_tf32);
    at::globalContext().setAllowTF32CuDNN(*options.cuda_tf32);
  }
  if (options.cuda_autotune) at::globalContext().setBenchmarkCuDNN(true);
}

void keep_freed_memory() {
#ifdef __GLIBC__
  if (!process_variable("MALLOC_MMAP_THRESHOLD_")) mallopt(M_MMAP_THRESHOLD, 32 << 20);  // glibc's largest
  if (!process_variable("MALLOC_TRIM_THRESHOLD_")) mallopt(M_TRIM_THRESHOLD, 1 << 30);
#endif
}

void print_warnings_once() {
  class OnceOnly final : public c10::WarningHandler {
    void process(const c10::Warning& warning) override {
      constexpr size_t kMostRemembered = 1000;
      if (seen_.contains(warning.msg())) return;
      if (seen_.size() < kMostRemembered) seen_.insert(warning.msg());
      log::warning("LibTorch says: ", warning.msg());
    }

    std::set<std::string> seen_;
  };
  const c10::WarningHandler& present = *c10::WarningUtils::get_warning_handler();
  if (typeid(present) != typeid(c10::WarningHandler)) return;  // The program has its own.
  thread_local auto* const handler = new OnceOnly;
  c10::WarningUtils::set_warning_handler(handler);
}

void remove_openmp_marker() {
  at::get_num_threads();  // OpenMP makes the file when it starts.
  shm_unlink(concat("/__KMP_REGISTERED_LIB_", getpid(), '_', getuid()).c_str());
}

void seed_generators(uint64_t seed, int rank, c10::Device device) {
  for (const c10::Device drawn : random_devices(device))
    seed_generator(drawn, rank == 0 ? seed : derive_seed(seed, rank));
}

}  // namespace lockstep::detail
