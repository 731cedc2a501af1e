#pragma once

#include <string>
#include <vector>

#include <lockstep/engine/data/dataset.h>
#include <lockstep/engine/loss.h>

namespace lockstep {

/// A collate function for samples of different lengths. It pads each tensor at the end of its first dimension, to the
/// longest of its kind in the rank's share, and adds a bool mask [rows, length] of where the first input is real.
struct PadCollate {
  /// For the first input. Other inputs are padded with 0.
  double padding = 0;
  double target_padding = kIgnoredTarget;

  /// The mask's field. For a C++ model, which takes its inputs by position, leave it empty. Samples that have a field
  /// of this name keep their own.
  std::string mask = "attention_mask";

  /// Rounds each length up to a multiple, so that kernels which plan for each shape meet only a few.
  int64_t multiple_of = 1;

  /// The tensors that are no sequences, and so are not rounded up: "targets", or a field's name or place.
  std::vector<std::string> fixed_length = {};

  template <detail::TensorSample Sample>
  Batch operator()(const std::vector<Sample>& samples) const {
    return detail_pad(detail::as_batches(samples));
  }

  [[nodiscard]] Batch detail_pad(std::vector<Batch> samples) const;
};

}  // namespace lockstep
