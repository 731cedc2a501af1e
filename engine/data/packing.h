#pragma once

#include <optional>
#include <string>
#include <vector>

#include <lockstep/engine/data/dataset.h>
#include <lockstep/engine/loss.h>

namespace lockstep {

/// A collate function that needs no padding. It joins sequences end to end in one row, [1, tokens], and adds their
/// positions, which start from 0 in each sample. Every tensor of a sample must have that sample's length, and its
/// DataLoader needs `tokens`.
///
/// The model has to keep the samples apart by those positions, as the attention of transformers does when it gets no
/// mask and no cache. Supervised engines and `predict` try that on their first batch, and refuse a model that does not.
struct PackCollate {
  /// Tells a DataLoader that a piece costs the sum of its tokens. A collate function that calls this one may have it
  /// too.
  static constexpr bool kPacks = true;

  /// The positions' field. For a C++ model, which takes its inputs by position, leave it empty. Samples that have a
  /// field of this name keep their own.
  std::string positions = "position_ids";

  /// Whether the model compares each output with the next target, as those of transformers do. Each sample's first
  /// target is then ignored, or the sample before would have to predict it. By default that is taken for true, and
  /// targets are refused unless they are the tokens themselves or ignored.
  std::optional<bool> model_shifts_targets = {};
  int64_t ignored_target = kIgnoredTarget;

  /// Turn it off if the samples may see each other. The result then depends on how a batch is divided.
  bool tries_model = true;

  template <detail::TensorSample Sample>
  Batch operator()(const std::vector<Sample>& samples) const {
    return detail_pack(detail::as_batches(samples));
  }

  [[nodiscard]] Batch detail_pack(std::vector<Batch> samples) const;
};

}  // namespace lockstep
