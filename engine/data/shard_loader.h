#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <lockstep/core/identity.h>
#include <lockstep/data/tar_shards.h>
#include <lockstep/engine/data/dataset.h>
#include <lockstep/engine/data/loader_options.h>
#include <lockstep/formats/state_dict.h>

namespace lockstep {
namespace detail {

/// The part of ShardLoader that does not depend on the batch type.
class ShardLoaderBase {
 public:
  ShardLoaderBase(ShardLoaderBase&&) noexcept;
  ShardLoaderBase& operator=(ShardLoaderBase&&) noexcept;
  ~ShardLoaderBase();

  void start_pass(int64_t pass);
  [[nodiscard]] std::string identity() const;
  [[nodiscard]] StateDict state_dict() const;
  void load_state_dict(const StateDict& state);
  void load_state_dicts(const std::vector<StateDict>& states);

  /// How many samples of the batches that this rank has been given were left out by SkipSample.
  [[nodiscard]] int64_t skipped() const;

  [[nodiscard]] const Identity& detail_parts() const;

 protected:
  using Keep = std::function<void(const TarSample&, SampleRandom&)>;

  /// Calls `for_each_sample` once, with a function that decodes and keeps a sample, and returns the batch.
  using Assemble = std::function<std::shared_ptr<void>(const std::function<void(const Keep&)>& for_each_sample)>;

  ShardLoaderBase(const World& world, TarShards shards, const DataLoaderOptions& options, Assemble assemble,
                  Delivery::Route route);

  /// Null at the end of this rank's pass.
  std::shared_ptr<void> next_batch();

  /// A batch of the first sample that is not skipped, wherever the pass stands. Null if there is none.
  [[nodiscard]] std::shared_ptr<void> specimen() const;

 private:
  struct Reading;
  std::unique_ptr<Reading> reading_;
};

template <class Decode>
using DecodedBy = std::invoke_result_t<Decode&, const TarSample&, SampleRandom&>;

}  // namespace detail

/// A DataStream of the samples of tar shards. Each pass gives every sample once, on any numbers of ranks and workers,
/// and also across a resume on others. The ranks read different shards, and share those that are left over. So which
/// samples meet in a batch depends on the rank count, and a pass's last batches may be short.
///
/// Making one is a collective. Of the options, `drop_last`, `weights`, `lengths`, `micro_batch_size`, `tokens` and
/// `micro_batch_tokens` need a DataLoader.
template <class BatchType>
class ShardLoader : public detail::ShardLoaderBase {
 public:
  /// `decode(const TarSample&, SampleRandom&)` makes a sample, as a dataset's `get` does, on several threads at once.
  template <class Decode, class Collate = detail::DefaultCollate>
  ShardLoader(const World& world, TarShards shards, Decode decode, const DataLoaderOptions& options,
              Collate collate = {})
      : ShardLoaderBase(
            world, std::move(shards), options,
            [held = std::make_shared<std::pair<Decode, Collate>>(std::move(decode), std::move(collate))](
                const auto& for_each_sample) {
              std::vector<detail::DecodedBy<Decode>> samples;
              for_each_sample([&](const TarSample& sample, SampleRandom& random) {
                samples.push_back(held->first(sample, random));
              });
              return std::make_shared<BatchType>(samples.empty() ? BatchType() : held->second(std::move(samples)));
            },
            detail::route_for<BatchType>(world, options, options.workers > 0)) {}

  std::optional<BatchType> next() {
    const auto batch = std::static_pointer_cast<BatchType>(next_batch());
    if (!batch) return std::nullopt;
    if constexpr (std::same_as<BatchType, Batch>) {
      if (batch->sample_count() == 0) return empty_batch();
    }
    return std::move(*batch);
  }

  /// A Batch has a sample's shapes, since a model that holds collectives has to run on it.
  [[nodiscard]] BatchType empty_batch() {
    if constexpr (std::same_as<BatchType, Batch>) {
      if (!empty_) {
        const auto one = std::static_pointer_cast<Batch>(specimen());
        empty_ = one ? detail::without_rows(*one) : Batch();
      }
      return *empty_;
    } else {
      return {};
    }
  }

 private:
  std::optional<Batch> empty_;
};

template <class Decode, class Collate = detail::DefaultCollate>
ShardLoader(const World&, TarShards, Decode, const DataLoaderOptions&, Collate = {})
    -> ShardLoader<std::invoke_result_t<Collate&, std::vector<detail::DecodedBy<Decode>>>>;

}  // namespace lockstep
