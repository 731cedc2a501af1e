#include <lockstep/torch_internals/tensors.h>

#include <ATen/EmptyTensor.h>
#include <ATen/ScalarOps.h>

namespace lockstep::detail {

size_t storage_bytes_for(at::IntArrayRef sizes, at::IntArrayRef strides, int64_t offset, at::ScalarType type) {
  return at::detail::computeStorageNbytes(sizes, strides, c10::elementSize(type), offset);
}

at::Tensor wrapped_number(const c10::Scalar& number) {
  return at::native::wrapped_scalar_tensor(number);
}

}  // namespace lockstep::detail
