#include <fstream>
#include <iomanip>
#include <iostream>

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/Version.h>
#include <ATen/ops/full.h>
#include <torch/version.h>

#include <lockstep/core/table.h>
#include <lockstep/core/version.h>
#include <lockstep/distributed/collectives/dispatch.h>
#include <lockstep/distributed/gpu/platform.h>
#include <lockstep/distributed/run.h>
#include <lockstep/distributed/startup/cores.h>
#include <lockstep/distributed/startup/sockets.h>
#include <lockstep/launch/commands.h>

namespace lockstep::launch {
namespace {

using detail::concat;
using detail::join;

std::string row(std::string_view name, std::string_view value) {
  return concat(std::left, std::setw(17), name, value, '\n');
}

std::string mebibytes(uint64_t bytes) {
  return concat(bytes >> 20U, " MiB");
}

std::string describe_job(const World& world) {
  const std::optional<std::string> mpi = detail::mpi_version();
  const auto& gpus = detail::gpu_platform();
  return row("Lockstep", version()) + row("LibTorch", concat(TORCH_VERSION, ", using ", at::get_cpu_capability())) +
         row("Back ends", concat("gloo; ", mpi ? concat("mpi (", *mpi, ')') : "mpi is not built", "; ",
                                 gpus ? concat("nccl (", gpus->version(), ')') : "nccl is not built")) +
         row("Launcher", to_string(detail::Dispatch::job(world).launch().launcher)) + row("Job", concat(world));
}

std::string describe_node(const World& world) {
  std::vector<std::string> interfaces;
  for (const auto& [name, address, prefix_length] : detail::network_interfaces())
    interfaces.push_back(concat(name, ' ', address, '/', prefix_length));
  interfaces.emplace_back("loopback");

  std::ifstream memory("/proc/meminfo");
  uint64_t available_kibibytes = 0;
  for (std::string word; memory >> word && word != "MemAvailable:";) {
  }
  memory >> available_kibibytes;
  std::error_code error;
  const auto space = std::filesystem::space("/dev/shm", error);
  const std::optional<double> quota = detail::cpu_quota();

  return row(concat("Node ", world.node()), printable(detail::first_line_of("/proc/sys/kernel/hostname"))) +
         row("  Interfaces", join(interfaces)) + row("  GPUs", concat(at::getNumGPUs())) +
         row("  CPU quota", quota ? concat(*quota, " cores") : "none") +
         row("  Shared memory", concat(mebibytes(available_kibibytes << 10U), " of memory available; ",
                                       error ? "no /dev/shm" : mebibytes(space.available) + " free in /dev/shm",
                                       ", which only MPI needs"));
}

std::string describe_rank(const World& world) {
  const std::string gpu =
      world.device().is_cpu() ? "" : concat(" (", detail::gpu_platform()->identity(world.device().index()), ')');
  return row(concat("  Rank ", world.rank()),
             concat("device ", world.device(), gpu, "; cores ", join(detail::usable_cores(), ","), "; threads ",
                    at::get_num_threads()));
}

std::string try_all_reduce(const World& world) {
  constexpr int64_t kElements = int64_t{1} << 18U;
  constexpr int kRounds = 5;
  const int64_t expected = int64_t{world.size()} * (world.size() + 1) / 2;
  Seconds fastest = Seconds::max();
  for (int round = 0; round < kRounds; ++round) {
    const at::Tensor values = at::full({kElements}, world.rank() + 1, at::kInt).to(world.device());
    world.barrier();
    const auto start = std::chrono::steady_clock::now();
    world.all_reduce(values);
    detail::StreamEvent(world.device()).wait();
    fastest = std::min<Seconds>(fastest, std::chrono::steady_clock::now() - start);
    if (!values.eq(expected).all().item<bool>()) detail::fail("the all-reduce gave a wrong sum on rank ", world.rank());
  }
  world.barrier();
  return row("All-reduce", concat("ok, 1 MiB in ", detail::fixed(fastest.count() * 1000, 3), " ms"));
}

}  // namespace

int doctor(int argc, const char* const* argv) {
  Flags flags("Describes this machine or job, and tries an all-reduce. Run it alone or under any launcher.");
  return run(argc, argv, flags, [](const World& world) {
    const auto descriptions =
        world.all_gather((world.local_rank() == 0 ? describe_node(world) : "") + describe_rank(world));
    if (world.rank() == 0) {
      std::cout << describe_job(world);
      for (const auto& ranks : detail::Dispatch::group(world).layout().ranks_of_node) {
        for (const int rank : ranks) std::cout << descriptions[rank];
      }
    }
    const std::string result = try_all_reduce(world);
    if (world.rank() == 0) std::cout << result << std::flush;
  });
}

}  // namespace lockstep::launch
