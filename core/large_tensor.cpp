#include <lockstep/core/large_tensor.h>

#include <sys/mman.h>

#include <memory>

#include <ATen/ops/empty_strided.h>

namespace lockstep::detail {

at::Tensor large_tensor(at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType type) {
  constexpr size_t kHugePage = size_t{2} << 20U;
  at::Tensor tensor = at::empty_strided(sizes, strides, type);
  void* start = tensor.data_ptr();
  size_t bytes = tensor.nbytes();
  if (std::align(kHugePage, kHugePage, start, bytes) != nullptr)
    madvise(start, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
  return tensor;
}

}  // namespace lockstep::detail
