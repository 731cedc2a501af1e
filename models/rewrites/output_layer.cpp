#include <lockstep/models/rewrites/rewrites.h>

namespace lockstep::detail::exported {

int64_t join_output_layers(Graph&, const std::vector<HeldInput>&) {
  return 0;
}

}  // namespace lockstep::detail::exported
