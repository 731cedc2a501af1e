#pragma once

#include <functional>
#include <span>
#include <vector>

#include <lockstep/engine/supervised.h>

namespace lockstep::detail {

/// For a loss that divides by several counts, or by none, and so cannot be weighted after backward.
struct ShareCounts {
  /// How many numbers there are: those that `count` gives, and then the rows.
  int64_t size;
  std::function<std::vector<at::Tensor>()> count;

  // Set by `add_up_counts`: their sums over the step, and its rows over the share's.
  at::Tensor totals = {};
  at::Tensor scale = {};
};

inline bool needs_counts(const StepBatch& batch) {
  return batch.parts.front().counts != nullptr;
}

/// Over all of a step's batches on all ranks. A collective, which does not wait for a GPU.
void add_up_counts(const World& world, const Division& division, std::span<const StepBatch> batches,
                   Precision precision);

}  // namespace lockstep::detail
