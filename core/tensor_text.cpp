#include <lockstep/core/tensor_text.h>

#include <ATen/core/TensorBase.h>

#include <lockstep/core/text.h>

namespace lockstep::detail {

std::string type_name(c10::ScalarType type) {
  return std::string(c10::getDtypeNames(type).first);
}

std::string describe(c10::ScalarType type, std::span<const int64_t> shape) {
  return concat(type_name(type), '[', join(shape), ']');
}

std::string describe(const at::TensorBase& tensor) {
  if (!tensor.defined()) return "an undefined tensor";
  return describe(tensor.scalar_type(), {tensor.sizes().data(), tensor.sizes().size()});
}

}  // namespace lockstep::detail
