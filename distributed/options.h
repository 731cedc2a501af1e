#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

#include <lockstep/core/text.h>

namespace lockstep {

/// The transport between ranks. Auto is NCCL for ranks on GPUs; otherwise it is MPI under `mpirun`, and Gloo elsewhere.
/// Under NCCL, CPU tensors travel as they would under Auto without GPUs.
enum class Backend : uint8_t { Auto, Gloo, Mpi, Nccl };

/// "auto", "gloo", "mpi" or "nccl".
std::string_view to_string(Backend backend);

/// What the ranks compute on. Auto is a GPU for each if any is visible, and otherwise the CPU.
enum class DeviceKind : uint8_t { Auto, Cpu, Cuda };

enum class ReduceOp : uint8_t { Sum, Mean, Min, Max, Product };

std::string_view to_string(ReduceOp op);

/// What joining a job does to the whole process. A program that manages some of this itself, such as a simulation or a
/// server, can decline it.
struct ProcessSetup {
  /// Replaces some of LibTorch's CPU kernels with faster ones. That lasts as long as the process.
  bool replace_kernels = true;

  /// Makes glibc keep freed memory, so that each step does not map and fault in its activations again.
  bool tune_allocator = true;

  /// Seeds LibTorch's generators, differently on each rank. Without it, see to it that the ranks' dropout differs.
  bool seed_generators = true;

  /// Gives LibTorch a thread for each core that the rank has to itself, moves a bound rank near its GPU, and lets
  /// Gloo's socket thread use the cores of the node's other ranks.
  bool set_threads = true;

  /// Ignores SIGPIPE and SIGXFSZ, unless they have handlers. Without it, a write to a rank that has died, or one past
  /// `ulimit -f`, can end the process before it has said why.
  bool ignore_signals = true;

  /// Raises the soft limit on open files, since a rank has a connection to each of the others.
  bool raise_file_limit = true;

  /// Sets the variables that keep Open MPI from listening within one node and from spinning, and LibTorch from ending
  /// the process for an error of NCCL's before the ranks have agreed on its cause.
  bool set_variables = true;

  /// On a GPU, prints each of LibTorch's warnings only once, as Python does.
  bool filter_warnings = true;

  /// All of it declined, also whatever later releases add.
  static constexpr ProcessSetup none() { return {false, false, false, false, false, false, false, false}; }
};

/// Gives a run the same bits on any number of ranks. See docs/reproducibility.md.
struct ExactMode {
  /// Each global batch is cut into pieces of so many samples, and each piece is computed by itself.
  int64_t piece_size = 1;

  /// Of each rank, whatever its cores, since LibTorch's kernels round differently with another number.
  int threads = 1;
};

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

  /// Whether float32 products and convolutions on a GPU may round their inputs to TF32's 10 bits, which is several
  /// times faster. Unset, LibTorch's choice stands: by default, convolutions may and products may not.
  std::optional<bool> cuda_tf32;

  /// cuDNN's benchmark mode: it times its algorithms for each new shape, so the bits can differ from run to run.
  bool cuda_autotune = false;

  ProcessSetup process{};

  /// Sums CPU tensors in a fixed order, each node's first if its ranks share memory, so that Gloo and MPI give the
  /// same bits. The back end then only carries bytes, with a message for each pair of nodes, which is slow on many.
  bool rank_ordered = false;

  std::optional<ExactMode> exact = {};
};

namespace detail {

inline constexpr auto kBackendNames = std::to_array<std::string_view>({"auto", "gloo", "mpi", "nccl"});
inline constexpr auto kDeviceKindNames = std::to_array<std::string_view>({"auto", "cpu", "cuda"});

}  // namespace detail
}  // namespace lockstep
