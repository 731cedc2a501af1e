#include <lockstep/models/rewrites/rewrites.h>

namespace lockstep::detail::exported {

int64_t fuse_adapters(Graph&) {
  return 0;
}

}  // namespace lockstep::detail::exported
