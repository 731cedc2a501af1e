#pragma once

#include <functional>
#include <iterator>
#include <memory>
#include <string>

#include <lockstep/distributed/world.h>
#include <lockstep/engine/data/data_identity.h>
#include <lockstep/engine/data/dataset.h>
#include <lockstep/engine/data/loader_options.h>
#include <lockstep/engine/data/pieces.h>

namespace lockstep {

namespace detail {

/// The part of DataLoader that does not depend on the batch type.
class LoaderBase {
 public:
  /// The batches in an epoch, which is the same on all ranks.
  [[nodiscard]] int64_t size() const { return sampler_.batch_count(); }
  [[nodiscard]] std::string identity() const { return sampler_.describe(); }

  [[nodiscard]] int64_t detail_samples() const { return sampler_.samples; }
  [[nodiscard]] const Identity& detail_parts() const { return data_identity_.get(); }

  /// Each number of rows that some rank's share, or some piece, of some batch has.
  [[nodiscard]] std::vector<int64_t> detail_share_sizes() const;

  /// The one that its options ask for, if any.
  [[nodiscard]] const std::shared_ptr<const Division>& detail_division() const { return asked_division_; }

  /// The same loader, whose batches are what `make` returns, filled.
  using MakePieces = std::shared_ptr<AnyPieces> (*)();
  [[nodiscard]] LoaderBase detail_in_pieces(MakePieces make) const;

  [[nodiscard]] std::shared_ptr<Delivery> detail_start(int64_t epoch, int64_t first_batch) const;

 protected:
  using Load = std::function<std::shared_ptr<void>(const ShareRequest&)>;

  /// How to tell the dataset from another, and what its batches are.
  struct Traits {
    DataIdentity::Content identity;  ///< Its own, if it has one.
    void (*add_batch)(Digest& digest, void* batch);
    std::vector<std::string> classes;
    bool packs;  ///< Its collate function.
  };

  LoaderBase(const World& world, int64_t samples, const DataLoaderOptions& options, Load load, Delivery::Route route,
             const Traits& traits);
  void stop_uploading();
  void allow_whole_shares() { asked_division_ = nullptr; }
  void take_all_in_order() { sampler_ = sampler_.in_order(); }
  int64_t take_epoch() { return (make_pieces_ ? *next_epoch_in_pieces_ : next_epoch_)++; }

 private:
  [[nodiscard]] std::shared_ptr<void> load_rows(int64_t batch, const ShareRequest& request) const;
  [[nodiscard]] std::shared_ptr<void> load_share(int64_t epoch, int64_t batch) const;

  Prefetcher::Limits limits_;
  Sampler sampler_;
  Load load_;
  Delivery::Route route_;
  DataIdentity data_identity_;

  MakePieces make_pieces_ = nullptr;
  std::shared_ptr<const Division> division_;
  std::shared_ptr<const Division> asked_division_;
  std::shared_ptr<const Division> division_in_pieces_;

  int64_t next_epoch_ = 0;

  /// Shared with each loader that `in_pieces` gives, since those tend to live for one loop.
  std::shared_ptr<int64_t> next_epoch_in_pieces_ = std::make_shared<int64_t>(0);
};

}  // namespace detail

/// This rank's share of each global batch of a dataset, which every rank holds whole. See dataset.h for what a dataset
/// needs. Making a loader is a collective, which checks that the ranks agree on the dataset's size, a sample of its
/// content, its classes and the options.
///
/// A share with no samples is a Batch of no rows, or a default-constructed batch of any other type.
template <class BatchType>
class DataLoader : public detail::LoaderBase {
 public:
  /// `collate` turns a vector of one or more samples into a batch.
  template <class Dataset, class Collate = detail::DefaultCollate>
  DataLoader(const World& world, Dataset dataset, const DataLoaderOptions& options, Collate collate = {});

  class Iterator {
   public:
    // NOLINTBEGIN(readability-identifier-naming): the standard's names
    using value_type = BatchType;
    using difference_type = std::ptrdiff_t;
    // NOLINTEND(readability-identifier-naming)

    explicit Iterator(std::shared_ptr<detail::Delivery> batches) : batches_(std::move(batches)) { ++*this; }

    BatchType& operator*() const { return *static_cast<BatchType*>(current_.get()); }
    Iterator& operator++() {
      current_ = batches_->next();
      return *this;
    }
    void operator++(int) { ++*this; }
    bool operator==(std::default_sentinel_t /*end*/) const { return current_ == nullptr; }

   private:
    std::shared_ptr<detail::Delivery> batches_;
    std::shared_ptr<void> current_;
  };

  /// The batches of one epoch, to be walked once.
  class Pass {
   public:
    explicit Pass(std::shared_ptr<detail::Delivery> batches) : batches_(std::move(batches)) {}

    [[nodiscard]] Iterator begin() const { return Iterator(batches_); }
    [[nodiscard]] std::default_sentinel_t end() const { return {}; }

   private:
    std::shared_ptr<detail::Delivery> batches_;
  };

  /// The batches of `epoch` from `first_batch` on. Both count from 0.
  [[nodiscard]] Pass pass(int64_t epoch, int64_t first_batch = 0) const {
    return Pass(detail_start(epoch, first_batch));
  }

  /// The same loader, giving each batch as Pieces, which a loop of one's own needs in exact mode, and with a
  /// `micro_batch_size` or `tokens`. Each piece is loaded and collated by itself. Each loop over any of the loaders
  /// that this gives is the next epoch.
  [[nodiscard]] DataLoader<Pieces<BatchType>> in_pieces() const {
    static_assert(std::is_standard_layout_v<Pieces<BatchType>>, "it is passed on by the address of its base");
    return DataLoader<Pieces<BatchType>>(
        detail_in_pieces([]() -> std::shared_ptr<detail::AnyPieces> { return std::make_shared<Pieces<BatchType>>(); }));
  }

  /// The same loader, with `upload` off, for timing. It gives whole shares, whatever its options.
  [[nodiscard]] DataLoader detail_on_host() const {
    DataLoader copy = *this;
    copy.stop_uploading();
    copy.allow_whole_shares();
    return copy;
  }

  /// The same loader, giving every sample once, in order.
  [[nodiscard]] DataLoader detail_in_order() const {
    DataLoader copy = *this;
    copy.take_all_in_order();
    return copy;
  }

  /// Each loop over the loader is the next epoch.
  Iterator begin() { return pass(take_epoch()).begin(); }
  [[nodiscard]] std::default_sentinel_t end() const { return {}; }

 private:
  template <class>
  friend class DataLoader;

  explicit DataLoader(LoaderBase base) : LoaderBase(std::move(base)) {}

  template <class Dataset, class Collate>
  DataLoader(const std::shared_ptr<std::pair<Dataset, Collate>>& held, const World& world,
             const DataLoaderOptions& options)
      : LoaderBase(
            world, detail::size_of(held->first), options,
            [held](const detail::ShareRequest& request) {
              return std::make_shared<BatchType>(load(held->first, held->second, request));
            },
            // Without workers a dataset may draw from the global generator, and a resume must repeat the order
            // of the draws.
            detail::route_for<BatchType>(world, options, options.workers > 0 || std::same_as<Dataset, TensorDataset>),
            traits_of<Collate>(std::shared_ptr<Dataset>(held, &held->first))) {}

  template <class Collate, class Dataset>
  static Traits traits_of(const std::shared_ptr<Dataset>& dataset) {
    Traits traits{
        .add_batch = [](Digest& digest, void* batch) { detail::add_batch_to(digest, *static_cast<BatchType*>(batch)); },
        .classes = detail::classes_of(*dataset),
        .packs = requires { requires Collate::kPacks; }};
    if constexpr (detail::HasIdentity<Dataset>)
      traits.identity = [dataset] { return std::string(dataset->identity()); };
    return traits;
  }

  template <class Dataset, class Collate>
  static BatchType load(Dataset& dataset, Collate& collate, const detail::ShareRequest& request) {
    try {
      if (!request.indices.empty()) return detail::load_batch(dataset, collate, request);
    } catch (const SkipSample&) {  // NOLINT(bugprone-empty-catch): the share is empty
    }
    if constexpr (std::same_as<BatchType, Batch>) {
      // A model that holds collectives has to run on no rows too, so the batch takes its shape from a sample.
      for (int64_t index = 0; true; ++index) {
        try {
          return detail::without_rows(detail::load_batch(dataset, collate, {{{index}, request.epoch_seed}}));
        } catch (const SkipSample&) {
          if (index + 1 == detail::size_of(dataset)) detail::fail("every sample of the dataset is skipped");
        }
      }
    } else {
      return BatchType();
    }
  }
};

// Not inline, so that handlers/prebuilt.h can spare programs its instantiation.
template <class BatchType>
template <class Dataset, class Collate>
DataLoader<BatchType>::DataLoader(const World& world, Dataset dataset, const DataLoaderOptions& options,
                                  Collate collate)
    : DataLoader(std::make_shared<std::pair<Dataset, Collate>>(std::move(dataset), std::move(collate)), world,
                 options) {}

template <class Dataset, class Collate = detail::DefaultCollate>
DataLoader(const World&, Dataset, const DataLoaderOptions&, Collate = {})
    -> DataLoader<detail::BatchOf<Dataset, Collate>>;

}  // namespace lockstep
