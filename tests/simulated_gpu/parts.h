#pragma once

#include <memory>

#include <ATen/core/Generator.h>

#include <lockstep/distributed/gpu/platform.h>

// What the simulated GPU's sources need of each other.

namespace lockstep::testing::simulated {

const at::Generator& gpu_generator();
void register_operators();
std::shared_ptr<detail::GpuPlatform> make_platform(int gpus);

}  // namespace lockstep::testing::simulated
