#pragma once

#include <cstdint>

#include <c10/core/Device.h>

#include <lockstep/distributed/startup/meeting.h>

namespace lockstep::detail {

/// Gives LibTorch as many compute threads as this rank has cores, unless OMP_NUM_THREADS is set, and warns if
/// `mpirun` has bound the ranks so that cores stand idle. Returns the rank's share of cores.
double set_thread_count(const LaunchInfo& launch, const Meeting& meeting);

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
