#pragma once

#include <utility>

#include <lockstep/engine/data/data_identity.h>
#include <lockstep/engine/data/dataset.h>

namespace lockstep {

struct MixOptions {
  int64_t classes = 0;

  /// Of the beta distributions from which a batch's share of each image is drawn. 0 turns that kind off, and with both
  /// on each batch gets one or the other.
  double mixup_alpha = 0.2;
  double cutmix_alpha = 1;

  /// Of a batch being mixed at all.
  double probability = 1;
};

namespace detail {

void check_mix_options(const MixOptions& options);

/// Mixes each of `share` with the one before it, which for the first is the only one of `before`.
Batch mix(Batch share, const Batch& before, uint64_t seed, const MixOptions& options);

}  // namespace detail

/// MixUp and CutMix as in torchvision: each image is mixed with the one before it in the global batch, so a rank loads
/// one more than its share. The images keep their type, and the targets become float32 probabilities [rows, classes].
/// Give it to a DataLoader directly.
template <class Dataset>
class MixedImages {
 public:
  MixedImages(Dataset dataset, const MixOptions& options) : dataset_(std::move(dataset)), options_(options) {
    detail::check_mix_options(options);
  }

  [[nodiscard]] int64_t size() { return detail::size_of(dataset_); }

  Batch fetch(const detail::ShareRequest& request) {
    Batch share = load(request.indices, request);
    // Some sample of the share has loaded, so going round ends there at the latest.
    for (int64_t places = 1; true; ++places) {
      try {
        const Batch before = load({request.before ? request.before(places) : request.indices.back()}, request);
        return detail::mix(std::move(share), before, request.batch_seed, options_);
      } catch (const SkipSample&) {
        if (!request.before || places >= request.global_rows) throw;
      }
    }
  }

  [[nodiscard]] std::string identity() const
    requires detail::HasIdentity<const Dataset>
  {
    return detail::concat(dataset_.identity(), " with mixup_alpha ", options_.mixup_alpha, ", cutmix_alpha ",
                          options_.cutmix_alpha, " and probability ", options_.probability);
  }

  [[nodiscard]] std::vector<std::string> classes() const { return detail::classes_of(dataset_); }

 private:
  Batch load(std::vector<int64_t> indices, const BatchRequest& request) {
    detail::DefaultCollate collate;
    return detail::load_batch(dataset_, collate, {{std::move(indices), request.epoch_seed}});
  }

  Dataset dataset_;
  MixOptions options_;
};

}  // namespace lockstep
