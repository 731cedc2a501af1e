#include <lockstep/engine/data/data_loader.h>

#include <algorithm>
#include <span>

#include <lockstep/distributed/collectives/agreement.h>

namespace lockstep::detail {

LoaderBase::LoaderBase(const World& world, int64_t samples, const DataLoaderOptions& options, Load load,
                       Delivery::Route route)
    : limits_(checked_limits(world, options)),
      sampler_(Sampler::of(samples, options, world.seed())),
      rank_(world.rank()),
      world_size_(world.size()),
      load_(std::move(load)),
      route_(std::move(route)) {
  if (const auto other = find_dissent(world.labelled("DataLoader's check of the dataset"), identity())) {
    fail("rank ", other->rank, "'s DataLoader has ", other->text, ", but rank 0's has ", other->text_of_rank_zero,
         ". Every rank needs the whole dataset and the same options");
  }
  if (size() < 1) fail("DataLoader has no batch to give from ", identity());
}

void LoaderBase::stop_uploading() {
  if (!route_.device.is_cpu()) route_.on_device = nullptr;
  route_.device = at::kCPU;
}

std::shared_ptr<Delivery> LoaderBase::start(int64_t epoch, int64_t first_batch) const {
  if (epoch < 0 || first_batch < 0)
    fail("a DataLoader has no epoch ", epoch, ", batch ", first_batch, ". Both count from 0");
  auto make = [sampler = sampler_, load = load_, epoch, rank = rank_, world_size = world_size_](int64_t batch) {
    const ShareRequest request = sampler.request(epoch, batch, rank, world_size);
    try {
      return load(request);
    } catch (const SampleError&) {
      throw;
    } catch (...) {
      const auto named = std::span(request.indices).first(std::min<size_t>(request.indices.size(), 8));
      fail("batch ", batch, " (samples ", join(named), named.size() < request.indices.size() ? ", ..." : "",
           ") could not be loaded: ", message_of());
    }
  };
  return std::make_shared<Delivery>(std::move(make), first_batch, size(), limits_, route_);
}

}  // namespace lockstep::detail
