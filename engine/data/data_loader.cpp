#include <lockstep/engine/data/data_loader.h>

#include <algorithm>
#include <span>

#include <lockstep/core/generators.h>
#include <lockstep/distributed/collectives/agreement.h>
#include <lockstep/distributed/collectives/dispatch.h>

namespace lockstep::detail {

LoaderBase::LoaderBase(const World& world, int64_t samples, const DataLoaderOptions& options, Load load,
                       Delivery::Route route, const Traits& traits)
    : limits_(checked_limits(world, options)),
      sampler_(Sampler::of(samples, options, world.seed())),
      rank_(world.rank()),
      world_size_(world.size()),
      load_(std::move(load)),
      route_(std::move(route)),
      exact_(world.exact()),
      any_piece_{
          .group = &Dispatch::group(world), .device = world.device(), .threads = exact_.value_or(ExactMode()).threads} {
  if (const auto other = find_dissent(world.labelled("DataLoader's check of the dataset"), identity())) {
    fail("rank ", other->rank, "'s DataLoader has ", other->text, ", but rank 0's has ", other->text_of_rank_zero,
         ". Every rank needs the whole dataset and the same options");
  }
  if (size() < 1) fail("DataLoader has no batch to give from ", identity());

  DataIdentity::Content content = traits.identity;
  if (!content) {
    const DigestSamples add_samples = [read = load_, add = traits.add_batch](const ShareRequest& request,
                                                                             Digest& digest) {
      add(digest, read(request).get());
    };
    content = [=, limits = limits_, device = world.device()] {
      return sample_content(samples, add_samples, limits, device);
    };
  }
  data_identity_ = DataIdentity(world, options.compare_data ? content : nullptr, traits.classes);
}

void LoaderBase::stop_uploading() {
  if (!route_.device.is_cpu()) route_.on_device = nullptr;
  route_.device = at::kCPU;
}

std::vector<int64_t> LoaderBase::detail_share_sizes() const {
  std::set<int64_t> sizes;
  for (const int64_t rows : sampler_.batch_sizes()) {
    if (make_pieces_ != nullptr && exact_) {
      sizes.insert({std::min(rows, exact_->piece_size), rows % exact_->piece_size});
    } else {
      sizes.insert({rows / world_size_, (rows + world_size_ - 1) / world_size_});
    }
  }
  return {sizes.begin(), sizes.end()};
}

LoaderBase LoaderBase::detail_in_pieces(MakePieces make) const {
  if (make_pieces_ != nullptr) fail("this DataLoader is in pieces already. A supervised engine takes the plain one");
  LoaderBase loader = *this;
  loader.make_pieces_ = make;
  loader.route_.for_each_tensor = [of_batch = route_.for_each_tensor](void* pieces, const TensorVisitor& visit) {
    for (const auto& batch : static_cast<AnyPieces*>(pieces)->detail_batches) of_batch(batch.get(), visit);
  };
  if (!route_.on_device) return loader;
  // It may draw from the global generator, unless workers call it.
  const bool may_draw = exact_ && (limits_.workers == 0 || !route_.device.is_cpu());
  loader.route_.on_device = [change = route_.on_device, may_draw, device = route_.device](void* delivered) {
    const AnyPieces& pieces = *static_cast<AnyPieces*>(delivered);
    std::optional<KeepGenerators> kept;
    if (may_draw) kept.emplace(device);
    for (size_t round = 0; round < pieces.detail_batches.size(); ++round) {
      if (may_draw) seed_generators_of(device, derive_seed(pieces.detail_rounds[round].seed, 1));
      change(pieces.detail_batches[round].get());
    }
  };
  return loader;
}

std::shared_ptr<void> LoaderBase::load_rows(int64_t batch, const ShareRequest& request) const try {
  return load_(request);
} catch (const SampleError&) {
  throw;
} catch (...) {
  const auto named = std::span(request.indices).first(std::min<size_t>(request.indices.size(), 8));
  fail("batch ", batch, " (samples ", join(named), named.size() < request.indices.size() ? ", ..." : "",
       ") could not be loaded: ", message_of());
}

std::shared_ptr<void> LoaderBase::load_share(int64_t epoch, int64_t batch) const {
  const auto whole_share = [&] { return load_rows(batch, sampler_.request(epoch, batch, rank_, world_size_)); };
  if (make_pieces_ == nullptr) return whole_share();
  std::shared_ptr<AnyPieces> pieces = make_pieces_();
  if (exact_) {
    load_pieces(epoch, batch, exact_->piece_size, *pieces);
  } else {
    pieces->detail_batches.push_back(whole_share());
  }
  return pieces;
}

void LoaderBase::load_pieces(int64_t epoch, int64_t batch, int64_t piece_size, AnyPieces& pieces) const {
  const int64_t rows = sampler_.rows_of(epoch, batch);
  const int64_t count = (rows - 1) / piece_size + 1;
  // Without workers, a dataset may draw from the global generator.
  std::optional<KeepGenerators> kept;
  if (limits_.workers == 0) kept.emplace(at::kCPU);
  for (int64_t number = rank_; number - rank_ < count; number += world_size_) {
    Piece& piece = pieces.detail_rounds.emplace_back(any_piece_);
    piece.number = number;
    piece.is_filler = number >= count;
    const ShareRequest request =
        sampler_.request_rows(epoch, batch, piece.is_filler ? rows : number * piece_size, piece_size);
    piece.seed = derive_seed(request.batch_seed, number);
    if (kept) seed_generator(at::kCPU, derive_seed(piece.seed, 0));
    pieces.detail_batches.push_back(load_rows(batch, request));
  }
}

std::shared_ptr<Delivery> LoaderBase::detail_start(int64_t epoch, int64_t first_batch) const {
  if (epoch < 0 || first_batch < 0)
    fail("a DataLoader has no epoch ", epoch, ", batch ", first_batch, ". Both count from 0");
  auto make = [loader = *this, epoch](int64_t batch) { return loader.load_share(epoch, batch); };
  return std::make_shared<Delivery>(std::move(make), first_batch, size(), limits_, route_);
}

}  // namespace lockstep::detail
