#pragma once

#include <cstdint>

#include <c10/core/Device.h>

#include <lockstep/distributed/options.h>
#include <lockstep/distributed/startup/meeting.h>

// All that joining a job does to the process as a whole. Each part is left out if `WorldOptions::process` says so.

namespace lockstep::detail {

/// What must precede the meeting of the ranks, and the job's first thread.
void prepare_process(const LaunchInfo& launch, const WorldOptions& options);

/// Makes glibc keep freed memory, and makes tensors reuse it. glibc's own MALLOC_ variables win, and so does a CPU
/// allocator that the program has set.
void tune_allocator();

/// LibTorch's CPU kernels, which exact mode's terms name, so this comes before the ranks compare those.
void set_up_kernels(const ProcessSetup& wanted);

/// What depends on the device, and on the other ranks of the machine. Returns the rank's share of cores. A collective.
double set_up_process(const LaunchInfo& launch, Meeting& meeting, c10::Device device, const WorldOptions& options);

/// Seeds LibTorch's generators: rank 0 with the seed itself, so that it builds the model that one process would.
void seed_generators(const WorldOptions& options, int stream, c10::Device device);

}  // namespace lockstep::detail
