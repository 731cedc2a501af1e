#pragma once

#include <functional>

#include <lockstep/engine/supervised.h>

namespace lockstep::detail {

/// The weighted mean of their own losses, if any has weight.
std::optional<WeightedLoss> joined_loss(const std::vector<SupervisedOutput>& pieces);

/// Computes each round of a batch in exact mode, and joins the outputs. A collective.
SupervisedOutput run_by_piece(const StepBatch& batch,
                              const std::function<SupervisedOutput(const MicroBatch<StepResult>&)>& compute);

}  // namespace lockstep::detail
