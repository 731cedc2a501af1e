#include <lockstep/core/precision.h>

#include <array>

#include <lockstep/core/error.h>

namespace lockstep {
namespace {

constexpr auto kNames = std::to_array<std::string_view>({"fp32", "bf16", "fp16"});

}  // namespace

std::string_view to_string(Precision precision) {
  return kNames.at(static_cast<size_t>(precision));
}

Precision parse_precision(std::string_view name) {
  return static_cast<Precision>(detail::index_of_choice("precision", name, kNames));
}

}  // namespace lockstep
