#pragma once

// A stand-in for CUDA and NCCL, on LibTorch's PrivateUse1 device. A program that links it gets SIMULATED_GPUS of them
// if that variable is set.
//
// Operators run at once on the CPU, but the order that a GPU would guarantee is tracked exactly: an access to memory
// that no event or wait orders after an earlier one on another stream is a fault, however the timing would have fallen.
// So is freeing memory that another stream still uses without the allocator's knowing, and touching a second GPU. Time
// is virtual, and nothing counts as finished until the host has waited for it. A process that has faults at exit fails.
//
// It has CUDA's autocast, and rounds otherwise than the CPU (rounding.h). With SIMULATED_GPU_LOG set, it prints each
// attention and each wait of the host, for tests of whole jobs.

#include <cstdint>
#include <string>
#include <vector>

namespace lockstep::testing::simulated {

bool is_active();

/// The faults since the last call.
std::vector<std::string> take_faults();

/// How often the host has waited for the GPU: to read a value, in a blocking copy, or on a stream or an event.
int64_t host_waits();

/// How many copies to the GPU have come from memory that is not pinned.
int64_t pageable_uploads();

/// What each scaled_dot_product_attention since the last call was given: its query, and then "no mask", "causal" or the
/// mask, as in "bfloat16[2, 4, 8, 16], mask bool[2, 1, 8, 8]".
std::vector<std::string> take_attentions();

/// The size of all the results that collectives have written.
int64_t bytes_from_nccl();

/// Queues a kernel of that length on the current stream.
void queue_work(double milliseconds);

/// What copying to the GPU costs, for each megabyte (10^6 bytes). From pageable memory it costs twice that.
inline constexpr double kUploadMillisecondsPerMegabyte = 0.1;

/// Queues a kernel that ends only when a communicator is aborted.
void queue_endless_work();

/// Makes this rank's next collective report an error, and never end, as NCCL's does when the network fails.
void break_next_collective();

}  // namespace lockstep::testing::simulated
