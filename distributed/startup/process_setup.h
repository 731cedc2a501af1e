#pragma once

#include <cstdint>

#include <c10/core/Device.h>

#include <lockstep/distributed/options.h>
#include <lockstep/distributed/startup/meeting.h>

namespace lockstep::detail {

/// The cores that each rank of the job may use.
using CoresByRank = std::vector<std::vector<int>>;

/// If `lockstep launch` has bound the ranks, divides its cores again, so that each rank runs beside its GPU.
/// `numa_nodes` has that of each rank's GPU, and is empty on CPUs.
CoresByRank settle_cores(const LaunchInfo& launch, const Meeting& meeting, const std::vector<int>& numa_nodes);

/// Gives LibTorch as many compute threads as this rank has cores, unless OMP_NUM_THREADS is set, and warns if
/// the launcher leaves cores idle. Returns the rank's share of cores.
double set_thread_count(const LaunchInfo& launch, const Meeting& meeting, const CoresByRank& cores, c10::Device device);

/// Applies the options for CUDA's libraries.
void configure_cuda_libraries(const WorldOptions& options);

/// Makes glibc keep freed memory, so that each step does not map and fault in its activations again. Its own MALLOC_
/// variables win.
void keep_freed_memory();

/// Makes this thread print each of LibTorch's warnings once, as Python does. cuDNN's recurrent layers give one at every
/// forward pass of a wrapped model.
void print_warnings_once();

/// Removes the file in /dev/shm with which LLVM's OpenMP looks for a second copy of itself, and which a kill would
/// leave.
void remove_openmp_marker();

/// Seeds LibTorch's generators: rank 0 with `seed` itself, so that it builds the model that one process would.
void seed_generators(uint64_t seed, int rank, c10::Device device);

}  // namespace lockstep::detail
