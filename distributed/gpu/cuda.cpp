// The only source that includes a CUDA or NCCL header.

#include <cstdlib>
#include <iomanip>

#include <ATen/cuda/CUDAContextLight.h>
#include <c10/cuda/CUDAFunctions.h>
#include <torch/csrc/cuda/nccl.h>
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>

#include <lockstep/core/environment.h>
#include <lockstep/core/error.h>
#include <lockstep/core/file.h>
#include <lockstep/distributed/gpu/platform.h>
#include <lockstep/distributed/startup/store.h>

namespace lockstep::detail {
namespace {

/// NcclLink keeps time.
constexpr std::chrono::hours kNoTimeout{24 * 365};

/// The layout of ProcessGroupNCCL's options depends on nccl.h, so another release's would corrupt memory.
void check_nccl_header() {
  const uint64_t built = torch::cuda::nccl::version();
  const uint64_t major = built >> 32U;
  const uint64_t minor = (built >> 16U) & 0xFFFFU;
  if (major == NCCL_MAJOR && minor == NCCL_MINOR) return;
  fail("Lockstep was built with the nccl.h of NCCL ", NCCL_MAJOR, '.', NCCL_MINOR, ", but LibTorch with that of ",
       major, '.', minor, ". Build it again with LOCKSTEP_NCCL_INCLUDE set to the folder of that release's");
}

class CudaPlatform final : public GpuPlatform {
 public:
  [[nodiscard]] std::string version() const override {
    return concat("CUDA ", CUDART_VERSION / 1000, '.', CUDART_VERSION % 1000 / 10, ", NCCL ", NCCL_MAJOR, '.',
                  NCCL_MINOR, '.', NCCL_PATCH);
  }

  [[nodiscard]] c10::DeviceType device_type() const override { return c10::kCUDA; }
  [[nodiscard]] int device_count() const override { return c10::cuda::device_count(); }

  /// A driver serves every runtime of its own major release.
  [[nodiscard]] std::optional<std::string> driver_problem() const override {
    int driver = 0;
    if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0) return std::nullopt;
    if (driver / 1000 < CUDART_VERSION / 1000) {
      return concat("NVIDIA's driver is for CUDA ", driver / 1000, '.', driver % 1000 / 10,
                    ", and this LibTorch needs one for CUDA ", CUDART_VERSION / 1000,
                    ". Update the driver, or build against a LibTorch for the older CUDA");
    }
    int count = 0;
    const cudaError_t status = cudaGetDeviceCount(&count);
    if (status == cudaSuccess || status == cudaErrorNoDevice || status == cudaErrorStubLibrary) return std::nullopt;
    return concat("NVIDIA's driver does not start (", cudaGetErrorString(status), "). Check that nvidia-smi works");
  }

  [[nodiscard]] int numa_node(c10::DeviceIndex index) const override {
    const cudaDeviceProp& gpu = *at::cuda::getDeviceProperties(index);
    const std::string address = concat(std::hex, std::setfill('0'), std::setw(4), gpu.pciDomainID, ':', std::setw(2),
                                       gpu.pciBusID, ':', std::setw(2), gpu.pciDeviceID, ".0");
    return static_cast<int>(
        parse_integer(first_line_of("/sys/bus/pci/devices/" + address + "/numa_node")).value_or(-1));
  }

  [[nodiscard]] std::string model(c10::DeviceIndex index) const override {
    return at::cuda::getDeviceProperties(index)->name;
  }

  [[nodiscard]] std::string identity(c10::DeviceIndex index) const override {
    const cudaDeviceProp& properties = *at::cuda::getDeviceProperties(index);
    std::string uuid;
    for (const char byte : properties.uuid.bytes) {
      uuid += concat(std::hex, std::setfill('0'), std::setw(2), int{static_cast<unsigned char>(byte)});
    }
    // NCCL takes processes that differ in this for different hosts, and then lets them share a GPU.
    const std::optional<std::string> host = process_variable("NCCL_HOSTID");
    return concat(properties.name, ' ', uuid, host ? " on " + *host : "");
  }

  /// On an error, LibTorch's own threads would pause for a minute, and then abort the process without the ranks' having
  /// agreed on the cause. torchrun sets the first of these to 1, so they are overwritten.
  void set_variables() const override {
    for (const char* name :
         {"TORCH_NCCL_ASYNC_ERROR_HANDLING", "TORCH_NCCL_ENABLE_MONITORING", "TORCH_NCCL_RETHROW_CUDA_ERRORS",
          "TORCH_NCCL_DUMP_ON_TIMEOUT", "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", "TORCH_NCCL_DESYNC_DEBUG",
          "TORCH_NCCL_BLOCKING_WAIT"}) {
      setenv(name, "0", 1);
    }
  }

  [[nodiscard]] c10::intrusive_ptr<c10d::Backend> communicator(const Store& store, int rank, int size) const override {
    check_nccl_header();
    const auto options = c10d::ProcessGroupNCCL::Options::create(/*is_high_priority_stream=*/true);
    options->timeout = kNoTimeout;
    return c10::make_intrusive<c10d::ProcessGroupNCCL>(store.keys, rank, size, options);
  }
};

}  // namespace

std::shared_ptr<GpuPlatform> make_cuda_platform() {
  return std::make_shared<CudaPlatform>();
}

}  // namespace lockstep::detail
