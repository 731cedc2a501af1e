#pragma once

#include <memory>

#include <lockstep/jobs/criterion.h>

namespace lockstep::jobs {

/// A Criterion that can be tried on a model by itself, in one process.
class Objective : public Criterion {
 public:
  [[nodiscard]] virtual WeightedLoss loss(const ExportedModel& model, const Batch& batch) const = 0;
};

/// By the fact "loss", which is "file" for the folder's loss.pt2, and by "class_dim" if there is an accuracy.
std::unique_ptr<Objective> objective_of(const Prepared& prepared);

/// The output named "logits", or else the first that has rows.
at::Tensor predictions_of(const ExportedModel& model, const Batch& batch);

}  // namespace lockstep::jobs
