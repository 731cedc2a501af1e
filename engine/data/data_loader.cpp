#include <lockstep/engine/data/data_loader.h>

#include <algorithm>
#include <span>

#include <lockstep/core/digest.h>
#include <lockstep/distributed/collectives/agreement.h>

namespace lockstep::detail {
namespace {

/// The ranks must agree on this, but a resume need not.
std::string describe_pieces(const DataLoaderOptions& options, bool packs) {
  Digest tokens;
  for (const int64_t count : options.tokens) tokens.add(count);
  return concat(options.micro_batch_size ? concat(", micro_batch_size ", *options.micro_batch_size) : "",
                options.micro_batch_tokens ? concat(", micro_batch_tokens ", *options.micro_batch_tokens) : "",
                packs ? ", packed" : "", options.tokens.empty() ? "" : ", tokens of " + tokens.text());
}

}  // namespace

LoaderBase::LoaderBase(const World& world, int64_t samples, const DataLoaderOptions& options, Load load,
                       Delivery::Route route, const Traits& traits)
    : limits_(checked_limits(world, options)),
      sampler_(Sampler::of(samples, options, world.seed())),
      load_(std::move(load)),
      route_(std::move(route)),
      division_(std::make_shared<const Division>(world)),
      asked_division_(Division::asked_for(world, options, samples, traits.packs)),
      division_in_pieces_(Division::of(world, asked_division_)) {
  const std::string terms = identity() + describe_pieces(options, traits.packs);
  if (const auto other = find_dissent(world.labelled("DataLoader's check of the dataset"), terms)) {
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
    for (const int64_t piece : division_->piece_sizes(rows)) sizes.insert(piece);
  }
  return {sizes.begin(), sizes.end()};
}

LoaderBase LoaderBase::detail_in_pieces(MakePieces make) const {
  if (make_pieces_ != nullptr) fail("this DataLoader is in pieces already. A supervised engine takes the plain one");
  LoaderBase loader = *this;
  loader.make_pieces_ = make;
  loader.division_ = division_in_pieces_;
  loader.route_.for_each_tensor = [of_batch = route_.for_each_tensor](void* pieces, const TensorVisitor& visit) {
    for (const auto& batch : static_cast<AnyPieces*>(pieces)->detail_batches) of_batch(batch.get(), visit);
  };
  if (!route_.on_device) return loader;
  // It may draw from the global generator, unless workers call it.
  const bool may_draw = limits_.workers == 0 || !route_.device.is_cpu();
  loader.route_.on_device = [change = route_.on_device, may_draw](void* delivered) {
    const AnyPieces& pieces = *static_cast<AnyPieces*>(delivered);
    pieces.detail_division->transform(pieces, may_draw, change);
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
  AnyPieces loaded = division_->load(sampler_, epoch, batch, /*may_draw=*/limits_.workers == 0,
                                     [&](const ShareRequest& request) { return load_rows(batch, request); });
  if (make_pieces_ == nullptr) return loaded.detail_batches.front();
  loaded.detail_division = division_;
  std::shared_ptr<AnyPieces> pieces = make_pieces_();
  *pieces = std::move(loaded);
  return pieces;
}

std::shared_ptr<Delivery> LoaderBase::detail_start(int64_t epoch, int64_t first_batch) const {
  if (epoch < 0 || first_batch < 0)
    fail("a DataLoader has no epoch ", epoch, ", batch ", first_batch, ". Both count from 0");
  if (asked_division_ && make_pieces_ == nullptr) {
    fail(
        "a DataLoader with a micro_batch_size or tokens gives each batch in pieces. A loop or a step of your own needs "
        "its in_pieces(): call accumulate() within the pieces' for_each, and backward({}, 0) after it");
  }
  auto make = [loader = *this, epoch](int64_t batch) { return loader.load_share(epoch, batch); };
  return std::make_shared<Delivery>(std::move(make), first_batch, size(), limits_, route_);
}

}  // namespace lockstep::detail
