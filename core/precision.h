#pragma once

#include <cstdint>
#include <string_view>

#include <c10/core/ScalarType.h>

namespace lockstep {

enum class Precision : uint8_t { Float32, BFloat16, Float16 };

/// "fp32", "bf16" or "fp16".
std::string_view to_string(Precision precision);
Precision parse_precision(std::string_view name);

constexpr c10::ScalarType scalar_type(Precision precision) {
  if (precision == Precision::Float32) return c10::ScalarType::Float;
  return precision == Precision::BFloat16 ? c10::ScalarType::BFloat16 : c10::ScalarType::Half;
}

}  // namespace lockstep
