#include <lockstep/distributed/parallel/dropout_seeds.h>

#include <algorithm>

#include <lockstep/core/generators.h>
#include <lockstep/core/random.h>
#include <lockstep/distributed/collectives/dispatch.h>

namespace lockstep::detail {

void separate_dropout_seeds(const World& world) {
  const Job& job = Dispatch::job(world);
  if (!job.launch().hosted_ranks) return;
  const uint64_t seed = generator_seed(at::kCPU);
  const std::vector<std::string> seeds = world.labelled("the generators' seeds").all_gather(std::to_string(seed));
  const bool is_taken = std::ranges::find(seeds, seeds[world.rank()]) < seeds.begin() + world.rank();
  if (is_taken && job.options().process.seed_generators)
    seed_generators_of(world.device(), derive_seed(seed, job.launch().rank));
}

}  // namespace lockstep::detail
