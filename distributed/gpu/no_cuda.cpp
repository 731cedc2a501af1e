#include <lockstep/distributed/gpu/platform.h>

namespace lockstep::detail {

std::shared_ptr<GpuPlatform> make_cuda_platform() {
  return nullptr;
}

}  // namespace lockstep::detail
