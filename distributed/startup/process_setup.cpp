#include <lockstep/distributed/startup/process_setup.h>

#include <sys/mman.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <set>

#include <ATen/Context.h>
#include <ATen/Parallel.h>

#include <lockstep/core/environment.h>
#include <lockstep/core/file.h>
#include <lockstep/core/generators.h>
#include <lockstep/core/log.h>
#include <lockstep/core/random.h>
#include <lockstep/core/stream.h>
#include <lockstep/distributed/backends/link.h>
#include <lockstep/distributed/gpu/platform.h>
#include <lockstep/distributed/startup/sockets.h>
#include <lockstep/distributed/startup/threads.h>
#include <lockstep/kernels/convolution_guard.h>
#include <lockstep/kernels/kernels.h>

namespace lockstep::detail {
namespace {

void configure_cuda_libraries(const WorldOptions& options) {
  if (options.cuda_tf32) {
    at::globalContext().setAllowTF32CuBLAS(*options.cuda_tf32);
    at::globalContext().setAllowTF32CuDNN(*options.cuda_tf32);
  }
  if (options.cuda_autotune) at::globalContext().setBenchmarkCuDNN(true);
}

/// It overrides what the program has declined, since the mode cannot do without it.
void fix_arithmetic(const ExactMode& exact, c10::Device device) {
  at::set_num_threads(exact.threads);
  if (device.is_cpu()) return;
  at::globalContext().setDeterministicAlgorithms(true, /*warn_only=*/false);
  at::globalContext().setDeterministicFillUninitializedMemory(false);
  at::globalContext().setBenchmarkCuDNN(false);
}

/// cuDNN's recurrent layers give one at every forward pass of a wrapped model.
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

/// LLVM's OpenMP looks for a second copy of itself with a file in /dev/shm, which a kill would leave.
void remove_openmp_file() {
  at::get_num_threads();  // OpenMP makes the file when it starts.
  shm_unlink(concat("/__KMP_REGISTERED_LIB_", getpid(), '_', getuid()).c_str());
}

}  // namespace

void prepare_process(const LaunchInfo& launch, const WorldOptions& options) {
  const ProcessSetup& wanted = options.process;
  may_ignore_signals = wanted.ignore_signals;
  if (wanted.set_threads) remove_openmp_file();
  if (wanted.set_variables && gpu_platform()) gpu_platform()->set_variables();
  if (options.exact && gpu_platform()) setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8", /*replace=*/0);
  if (wanted.set_variables && (launch.launcher == Launcher::Mpirun || options.backend == Backend::Mpi)) {
    set_mpi_variables();
  }
  if (launch.size == 1) return;
  if (wanted.raise_file_limit) raise_file_limit();
  ignore_unless_handled(SIGPIPE);  // Gloo writes to its sockets without MSG_NOSIGNAL.
}

void set_up_kernels(const ProcessSetup& wanted) {
  guard_convolution();
  if (wanted.replace_kernels) replace_kernels();
}

double set_up_process(const LaunchInfo& launch, Meeting& meeting, c10::Device device, const WorldOptions& options) {
  const ProcessSetup& wanted = options.process;
  const std::vector<int> numa_nodes =
      device.is_cpu() ? std::vector<int>() : meeting.gather_in_node(gpu_platform()->numa_node(device.index()));
  const CoresByRank cores = wanted.set_threads ? bind_near_gpus(launch, meeting, numa_nodes) : cores_at_start(meeting);
  use_device(device);
  configure_cuda_libraries(options);
  if (wanted.filter_warnings && !device.is_cpu()) print_warnings_once();
  if (wanted.tune_allocator) tune_allocator();
  if (options.exact) {
    fix_arithmetic(*options.exact, device);
  } else if (wanted.set_threads) {
    set_thread_count(launch, meeting, cores, device);
  }
  return own_core_share(launch, meeting, cores);
}

void seed_generators(const WorldOptions& options, int stream, c10::Device device) {
  if (!options.process.seed_generators) return;
  seed_generators_of(device, stream == 0 ? options.seed : derive_seed(options.seed, stream));
}

}  // namespace lockstep::detail
