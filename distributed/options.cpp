#include <lockstep/distributed/options.h>

#include <algorithm>
#include <array>

#include <lockstep/core/error.h>

namespace lockstep {
namespace {

constexpr auto kBackendNames = std::to_array<std::string_view>({"auto", "gloo", "mpi", "nccl"});
constexpr auto kReduceOpNames = std::to_array<std::string_view>({"sum", "mean", "min", "max", "product"});

}  // namespace

std::string_view to_string(Backend backend) {
  return kBackendNames.at(static_cast<size_t>(backend));
}

Backend parse_backend(std::string_view name) {
  const auto* const found = std::ranges::find(kBackendNames, name);
  if (found == kBackendNames.end()) {
    detail::fail("there is no back end ", detail::quote(name), ". Choose one of ", detail::join(kBackendNames));
  }
  return static_cast<Backend>(found - kBackendNames.begin());
}

std::string_view to_string(ReduceOp op) {
  return kReduceOpNames.at(static_cast<size_t>(op));
}

}  // namespace lockstep
