#include <lockstep/distributed/startup/process_setup.h>

#include <malloc.h>
#include <sys/mman.h>
#include <unistd.h>

#include <set>

#include <ATen/Parallel.h>

#include <lockstep/core/generators.h>
#include <lockstep/core/log.h>
#include <lockstep/core/random.h>
#include <lockstep/distributed/startup/cores.h>

namespace lockstep::detail {

double set_thread_count(const LaunchInfo& launch, const Meeting& meeting) {
  const Layout layout = meeting.layout();
  std::vector<std::vector<int>> cores;
  for (const int rank : layout.neighbours_of(launch.rank)) cores.push_back(meeting.introductions()[rank].cores);
  const int local_rank = layout.local_rank_of_rank[launch.rank];
  const std::optional<double> quota = cpu_quota();
  const double share = core_share(cores, local_rank, quota);
  if (process_variable("OMP_NUM_THREADS")) return share;

  const int threads = threads_for(share);
  at::set_num_threads(threads);
  if (launch.launcher == Launcher::Mpirun && launch.rank == 0) {
    // mpirun itself is not bound, so its cores are those that the job could have.
    const int unbound = threads_for(core_share(std::vector(cores.size(), usable_cores(getppid())), local_rank, quota));
    if (unbound > threads) {
      log::warning("mpirun has bound this rank to ", threads, threads == 1 ? " core" : " cores", " of the ", unbound,
                   " that it could use. Add '--map-by slot:PE=", unbound, "' or '--bind-to none' to mpirun's flags");
    }
  }
  return share;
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
