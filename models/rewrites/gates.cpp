#include <lockstep/models/rewrites/rewrites.h>

namespace lockstep::detail::exported {

int64_t fuse_gates(Graph&) {
  return 0;
}

}  // namespace lockstep::detail::exported
