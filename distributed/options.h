#pragma once

#include <cstdint>
#include <string_view>

#include <lockstep/core/text.h>

namespace lockstep {

/// The transport between ranks. Auto is NCCL for ranks on GPUs; otherwise it is MPI under `mpirun`, and Gloo elsewhere.
/// Under NCCL, CPU tensors travel as they would under Auto without GPUs.
enum class Backend : uint8_t { Auto, Gloo, Mpi, Nccl };

/// "auto", "gloo", "mpi" or "nccl".
std::string_view to_string(Backend backend);
Backend parse_backend(std::string_view name);

/// What the ranks compute on. Auto is a GPU for each if any is visible, and otherwise the CPU.
enum class DeviceKind : uint8_t { Auto, Cpu, Cuda };

/// From "auto", "cpu" or "cuda".
DeviceKind parse_device_kind(std::string_view name);

enum class ReduceOp : uint8_t { Sum, Mean, Min, Max, Product };

std::string_view to_string(ReduceOp op);

struct WorldOptions {
  Backend backend = Backend::Auto;

  /// Whether the ranks of one node exchange CPU tensors through shared memory rather than the back end.
  bool shared_memory = true;

  /// The longest that a rank waits for the others, at start-up or in a collective, before the job fails.
  Seconds timeout{600};

  /// Seeds LibTorch's generators and the data order. Rank 0 uses it as it is, and each other rank a seed derived
  /// from it.
  uint64_t seed = 0;

  DeviceKind device = DeviceKind::Auto;
};

}  // namespace lockstep
