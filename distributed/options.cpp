#include <lockstep/distributed/options.h>

#include <array>

namespace lockstep {

std::string_view to_string(Backend backend) {
  return detail::kBackendNames.at(static_cast<size_t>(backend));
}

std::string_view to_string(ReduceOp op) {
  return std::array{"sum", "mean", "min", "max", "product"}.at(static_cast<size_t>(op));
}

}  // namespace lockstep
