#pragma once

#include <cstdint>
#include <span>
#include <string>

#include <c10/core/ScalarType.h>

namespace at {
class TensorBase;
}

namespace lockstep::detail {

/// The name that Python gives a type, such as "float32".
std::string type_name(c10::ScalarType type);

/// A type and shape, such as "float32[3, 4]".
std::string describe(c10::ScalarType type, std::span<const int64_t> shape);
std::string describe(const at::TensorBase& tensor);

}  // namespace lockstep::detail
