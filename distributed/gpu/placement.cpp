#include <lockstep/distributed/gpu/placement.h>

#include <cstdlib>

#include <lockstep/core/error.h>
#include <lockstep/distributed/collectives/layout.h>

namespace lockstep::detail {

c10::Device choose_device(const WorldOptions& options, const GpuPlatform* platform, int local_rank) {
  const bool wants_nccl = options.backend == Backend::Nccl;
  if (options.device == DeviceKind::Cpu) {
    if (wants_nccl) fail("the nccl back end connects GPUs, so it does not go with --device cpu. Use gloo or mpi");
    return c10::kCPU;
  }
  if (const int visible = platform != nullptr ? platform->device_count() : 0; visible > 0) {
    return {platform->device_type(), static_cast<c10::DeviceIndex>(local_rank % visible)};
  }
  const std::optional<std::string> problem = platform != nullptr ? platform->driver_problem() : std::nullopt;
  if (!wants_nccl && options.device == DeviceKind::Auto) {
    if (problem) fail("the GPU cannot be used: ", *problem, ". To train on the CPU instead, pass --device cpu");
    return c10::kCPU;
  }

  const char* const wanted = wants_nccl ? "the nccl back end" : "--device cuda";
  if (platform == nullptr) {
    fail(wanted, " is not available: this program was built without CUDA. ",
         "Use a PyTorch that has CUDA, and in a build from source leave LOCKSTEP_WITH_CUDA on");
  }
  if (problem) fail(wanted, " is not available: ", *problem);
  const char* const mask = std::getenv("CUDA_VISIBLE_DEVICES");
  fail(wanted, " is not available: this program was built with CUDA, but no GPU is visible. ",
       mask != nullptr ? concat("CUDA_VISIBLE_DEVICES is ", quote(mask)) : "Check that nvidia-smi lists one");
}

void check_gpus_differ(const std::vector<std::string>& identity_of_rank) {
  const Layout by_gpu(identity_of_rank);
  for (const std::vector<int>& users : by_gpu.ranks_of_node) {
    if (users.size() == 1) continue;
    fail(name_ranks(users), " would share one GPU (", printable(identity_of_rank[users.front()]),
         "), which NCCL cannot do. Start one rank for each GPU, or pass --backend gloo to share it, or --device cpu");
  }
}

}  // namespace lockstep::detail
