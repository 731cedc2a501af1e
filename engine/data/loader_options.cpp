#include <lockstep/engine/data/loader_options.h>

namespace lockstep::detail {

Prefetcher::Limits checked_limits(const World& world, const DataLoaderOptions& options) {
  constexpr int kMost = 1024;
  if (options.global_batch_size < 1)
    fail("DataLoader's global_batch_size must be 1 or more, not ", options.global_batch_size);
  if (options.workers < 0 || options.workers > kMost)
    fail("DataLoader's workers must be 0 to ", kMost, ", not ", options.workers);
  if (options.prefetch < 1 || options.prefetch > kMost)
    fail("DataLoader's prefetch must be 1 to ", kMost, ", not ", options.prefetch);
  return {.workers = options.workers, .ahead = options.workers * options.prefetch, .timeout = world.timeout()};
}

}  // namespace lockstep::detail
