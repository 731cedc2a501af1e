#pragma once

#include <memory>
#include <optional>
#include <string>

#include <c10/core/Device.h>
#include <c10/util/intrusive_ptr.h>

namespace c10d {
class Backend;
}

namespace lockstep::detail {

struct Store;

/// All that Lockstep needs of CUDA and NCCL beyond LibTorch's generic interfaces. The tests have a simulated one.
class GpuPlatform {
 public:
  virtual ~GpuPlatform() = default;

  /// Such as "CUDA 13.0, NCCL 2.28.9".
  [[nodiscard]] virtual std::string version() const = 0;

  [[nodiscard]] virtual c10::DeviceType device_type() const = 0;

  /// The GPUs that this process sees, which is none without a driver.
  [[nodiscard]] virtual int device_count() const = 0;

  /// What keeps an installed driver from working with this build, if anything does.
  [[nodiscard]] virtual std::optional<std::string> driver_problem() const { return std::nullopt; }

  /// That of the cores nearest to the GPU, or -1 if it is unknown.
  [[nodiscard]] virtual int numa_node(c10::DeviceIndex index) const = 0;

  /// A name that is equal exactly for one physical GPU, whichever index a process sees it at.
  [[nodiscard]] virtual std::string identity(c10::DeviceIndex index) const = 0;

  /// Such as "NVIDIA H100".
  [[nodiscard]] virtual std::string model(c10::DeviceIndex /*index*/) const { return "a GPU"; }

  /// Sets the environment that `communicator` needs. It is called before the job starts any thread.
  virtual void set_variables() const = 0;

  /// A communicator, which connects at its first collective. It must leave timeouts and errors to its caller.
  [[nodiscard]] virtual c10::intrusive_ptr<c10d::Backend> communicator(const Store& store, int rank,
                                                                       int size) const = 0;
};

/// Null in a build without CUDA.
std::shared_ptr<GpuPlatform> make_cuda_platform();

/// The platform of the jobs that this process joins.
inline std::shared_ptr<GpuPlatform>& gpu_platform() {
  static std::shared_ptr<GpuPlatform> platform = make_cuda_platform();
  return platform;
}

}  // namespace lockstep::detail
