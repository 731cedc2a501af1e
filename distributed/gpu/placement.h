#pragma once

#include <string>
#include <vector>

#include <lockstep/distributed/gpu/platform.h>
#include <lockstep/distributed/options.h>

namespace lockstep::detail {

/// Where a rank computes. A launcher may show each rank one GPU, or all of its node's. Throws, saying what is missing,
/// if the options ask for a GPU and there is none, or if they allow one and its driver does not work.
/// `platform` is null in a build without CUDA.
c10::Device choose_device(const WorldOptions& options, const GpuPlatform* platform, int local_rank);

/// Throws if two ranks name the same GPU, on which NCCL cannot run both.
void check_gpus_differ(const std::vector<std::string>& identity_of_rank);

}  // namespace lockstep::detail
