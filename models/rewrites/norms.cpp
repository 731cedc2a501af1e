#include <lockstep/models/rewrites/rewrites.h>

namespace lockstep::detail::exported {

int64_t fuse_norms(Graph&) {
  return 0;
}

}  // namespace lockstep::detail::exported
