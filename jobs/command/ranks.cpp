#include <lockstep/jobs/command/ranks.h>

#include <unistd.h>

#include <algorithm>

#include <lockstep/core/environment.h>
#include <lockstep/core/file.h>
#include <lockstep/distributed/gpu/placement.h>
#include <lockstep/distributed/gpu/platform.h>
#include <lockstep/distributed/startup/cores.h>

namespace lockstep::jobs {
namespace {

/// With fewer, a rank on a CPU spends its time on the weights rather than on the samples, and threads do better.
constexpr int64_t kLeastSamplesOfRank = 4;

/// This machine's, or its control group's. What is free at the moment would change a job's ranks from run to run.
int64_t memory_limit() {
  int64_t limit = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  const std::filesystem::path root = "/sys/fs/cgroup";
  const auto apply = [&](const std::filesystem::path& file) {
    limit = std::min(limit, detail::parse_integer(detail::first_line_of(file)).value_or(limit));
  };
  apply(root / "memory/memory.limit_in_bytes");
  const std::filesystem::path own = detail::split(detail::first_line_of("/proc/self/cgroup"), ':').back();
  for (std::filesystem::path group = own.relative_path();; group = group.parent_path()) {
    apply(root / group / "memory.max");
    if (group.empty()) return limit;
  }
}

/// Each has LibTorch, the trained weights and their gradients. Half of the memory is left for what the ranks divide.
int64_t ranks_within_memory(const Prepared& prepared) {
  constexpr int64_t kBytesOfProcess = int64_t{256} << 20U;
  constexpr int64_t kBytesOfParameter = 8;
  const auto trained = prepared.facts.value("trained_parameters", prepared.facts.at("parameters").get<int64_t>());
  return memory_limit() / 2 / (kBytesOfProcess + kBytesOfParameter * trained);
}

int64_t divided_up(int64_t count, int64_t divisor) {
  return (count + divisor - 1) / divisor;
}

}  // namespace

WorldOptions world_options_of(const Job& job) {
  const auto piece_size = job.get<int64_t>("exact");
  const size_t device = detail::index_of_choice("device", job.get<std::string>("device"), detail::kDeviceKindNames);
  return {.timeout = Seconds(job.get<double>("timeout")),
          .seed = job.get<uint64_t>("seed"),
          .device = static_cast<DeviceKind>(device),
          .exact = piece_size > 0 ? std::optional(ExactMode{piece_size}) : std::nullopt};
}

int gpus_for(const Job& job) {
  try {
    if (detail::choose_device(world_options_of(job), detail::gpu_platform().get(), 0).is_cpu()) return 0;
  } catch (const Error& error) {
    job.refuse("device", detail::concat(error.what(), ". For the CPU, a job has device=cpu"));
  }
  const int gpus = detail::gpu_platform()->device_count();
  if (job.at("ranks").is_number() && job.get<int>("ranks") > gpus)
    job.refuse("ranks", detail::concat("each needs a GPU, and there are ", gpus, ". Give ranks=auto, or device=cpu"));
  return gpus;
}

int ranks_for(const Job& job, const Prepared& prepared) {
  if (job.at("ranks").is_number()) return job.get<int>("ranks");
  const auto batch_size = job.get<int64_t>("batch_size");
  const auto piece_size = job.get<int64_t>("exact");
  const int64_t pieces = divided_up(batch_size, std::max<int64_t>(piece_size, 1));
  if (const int64_t gpus = gpus_for(job); gpus > 0) return static_cast<int>(std::min(gpus, pieces));

  const int64_t cores = detail::threads_for(detail::core_share({detail::usable_cores()}, 0, detail::cpu_quota()));
  const int64_t useful = piece_size > 0 ? pieces : batch_size / kLeastSamplesOfRank;
  const int64_t most = std::clamp<int64_t>(std::min(useful, ranks_within_memory(prepared)), 1, cores);
  if (piece_size > 0) return static_cast<int>(most);  // Each has one thread.

  // The slowest rank sets the pace, so all get as many threads.
  const auto asked = detail::parse_integer(detail::process_variable("OMP_NUM_THREADS").value_or(""));
  return static_cast<int>(cores / std::clamp(asked.value_or(1), divided_up(cores, most), cores));
}

}  // namespace lockstep::jobs
