#pragma once

#include <memory>

#include <ATen/core/Generator.h>
#include <c10/core/DispatchKey.h>

#include <lockstep/distributed/gpu/platform.h>

namespace torch {
class Library;
}

// What the simulated GPU's sources need of each other.

namespace lockstep::testing::simulated {

const at::Generator& gpu_generator();

/// What it registers lasts as long as the process.
torch::Library& lasting_library(const char* space, c10::DispatchKey key);

void register_operators();
void register_autocast();
void register_attention();
void register_recurrent_cells();
std::shared_ptr<detail::GpuPlatform> make_platform(int gpus, std::optional<std::string> driver_problem = {});

}  // namespace lockstep::testing::simulated
