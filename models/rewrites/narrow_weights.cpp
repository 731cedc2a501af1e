#include <lockstep/models/rewrites/rewrites.h>

namespace lockstep::detail::exported {

int64_t keep_weights_narrow(Graph&, const std::vector<HeldInput>&) {
  return 0;
}

}  // namespace lockstep::detail::exported
