#include <lockstep/distributed/options.h>

#include <array>

#include <lockstep/core/error.h>

namespace lockstep {
namespace {

constexpr auto kReduceOpNames = std::to_array<std::string_view>({"sum", "mean", "min", "max", "product"});

}  // namespace

std::string_view to_string(Backend backend) {
  return detail::kBackendNames.at(static_cast<size_t>(backend));
}

Backend detail::parse_backend(std::string_view name) {
  return static_cast<Backend>(index_of_choice("back end", name, kBackendNames));
}

DeviceKind detail::parse_device_kind(std::string_view name) {
  return static_cast<DeviceKind>(index_of_choice("kind of device", name, kDeviceKindNames));
}

std::string_view to_string(ReduceOp op) {
  return kReduceOpNames.at(static_cast<size_t>(op));
}

}  // namespace lockstep
