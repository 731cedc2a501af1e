#pragma once

#include <functional>
#include <iterator>
#include <memory>
#include <optional>
#include <string>

#include <lockstep/distributed/world.h>
#include <lockstep/engine/data/dataset.h>
#include <lockstep/engine/data/delivery.h>

namespace lockstep {

struct DataLoaderOptions {
  /// The samples in one batch over all ranks. It need not be a multiple of the rank count.
  int64_t global_batch_size = 1;

  /// A new order for each epoch.
  bool shuffle = false;

  /// Leaves out a short last batch.
  bool drop_last = false;

  /// Threads that load batches ahead. With none, the training thread loads each, which is best for a TensorDataset.
  int workers = 0;

  /// How many batches each worker may be ahead.
  int prefetch = 2;

  /// By default, the world's.
  std::optional<uint64_t> seed;

  /// Whether a batch's tensors arrive on the rank's device. For a type of one's own, see `Batch::for_each_tensor`.
  bool upload = true;
};

namespace detail {

/// The part of DataLoader that does not depend on the batch type.
class LoaderBase {
 public:
  /// The batches in an epoch, which is the same on all ranks.
  [[nodiscard]] int64_t size() const { return sampler_.batch_count(); }
  [[nodiscard]] std::string identity() const { return sampler_.describe(); }

  /// Each number of rows that some rank's share of some batch has.
  [[nodiscard]] std::vector<int64_t> detail_share_sizes() const { return sampler_.share_sizes(world_size_); }

 protected:
  using Load = std::function<std::shared_ptr<void>(const BatchRequest&)>;

  LoaderBase(const World& world, int64_t samples, const DataLoaderOptions& options, Load load, Delivery::Route route);
  void stop_uploading() { route_.device = at::kCPU; }
  void take_all_in_order() { sampler_.shuffle = sampler_.drop_last = false; }
  [[nodiscard]] std::shared_ptr<Delivery> start(int64_t epoch, int64_t first_batch) const;

 private:
  Sampler sampler_;
  int rank_;
  int world_size_;
  Prefetcher::Limits limits_;
  Load load_;
  Delivery::Route route_;
};

}  // namespace detail

/// This rank's share of each global batch of a dataset, which every rank holds whole. See dataset.h for what a dataset
/// needs. Making a loader is a collective, which checks that the ranks agree on the dataset's size and the options.
///
/// A share with no samples is a Batch of no rows, or a default-constructed batch of any other type.
template <class BatchType>
class DataLoader : public detail::LoaderBase {
 public:
  /// `collate` turns a vector of one or more samples into a batch.
  template <class Dataset, class Collate = detail::DefaultCollate>
  DataLoader(const World& world, Dataset dataset, const DataLoaderOptions& options, Collate collate = {})
      : DataLoader(std::make_shared<std::pair<Dataset, Collate>>(std::move(dataset), std::move(collate)), world,
                   options) {}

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
  [[nodiscard]] Pass pass(int64_t epoch, int64_t first_batch = 0) const { return Pass(start(epoch, first_batch)); }

  /// The same loader, with `upload` off.
  [[nodiscard]] DataLoader detail_on_host() const {
    DataLoader copy = *this;
    copy.stop_uploading();
    return copy;
  }

  /// The same loader, with `shuffle` and `drop_last` off.
  [[nodiscard]] DataLoader detail_in_order() const {
    DataLoader copy = *this;
    copy.take_all_in_order();
    return copy;
  }

  /// Each loop over the loader is the next epoch.
  Iterator begin() { return pass(next_epoch_++).begin(); }
  [[nodiscard]] std::default_sentinel_t end() const { return {}; }

 private:
  template <class Dataset, class Collate>
  DataLoader(const std::shared_ptr<std::pair<Dataset, Collate>>& held, const World& world,
             const DataLoaderOptions& options)
      : LoaderBase(world, detail::size_of(held->first), options,
                   [held](const BatchRequest& request) {
                     return std::make_shared<BatchType>(load(held->first, held->second, request));
                   },
                   {.device = options.upload ? world.device() : at::kCPU,
                    .for_each_tensor =
                        [](void* batch, const detail::TensorVisitor& visit) {
                          detail::for_each_tensor(*static_cast<BatchType*>(batch), visit);
                        },
                    // Without workers a dataset may draw from the global generator, and a resume must repeat the order
                    // of the draws.
                    .looks_ahead = options.workers > 0 || std::same_as<Dataset, TensorDataset>}) {}

  template <class Dataset, class Collate>
  static BatchType load(Dataset& dataset, Collate& collate, const BatchRequest& request) {
    if (!request.indices.empty()) return detail::load_batch(dataset, collate, request);
    if constexpr (std::same_as<BatchType, Batch>) {
      // A model that holds collectives has to run on no rows too, so the batch takes its shape from a sample.
      Batch none = detail::load_batch(dataset, collate, {.indices = {0}, .epoch_seed = request.epoch_seed});
      detail::for_each_tensor(none,
                              [](at::Tensor& tensor) { tensor = tensor.dim() > 0 ? tensor.narrow(0, 0, 0) : tensor; });
      return none;
    } else {
      return BatchType();
    }
  }

  int64_t next_epoch_ = 0;
};

template <class Dataset, class Collate = detail::DefaultCollate>
DataLoader(const World&, Dataset, const DataLoaderOptions&, Collate = {})
    -> DataLoader<detail::BatchOf<Dataset, Collate>>;

}  // namespace lockstep
