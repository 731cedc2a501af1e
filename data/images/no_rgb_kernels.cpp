#include <lockstep/data/images/rgb_kernels.h>

at::Tensor lockstep::detail::try_resizing(const at::Tensor& /*pixels*/, int64_t /*height*/, int64_t /*width*/) {
  return {};
}
