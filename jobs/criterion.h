#pragma once

#include <memory>

#include <lockstep/engine/supervised.h>
#include <lockstep/jobs/task.h>

namespace lockstep::jobs {

using Model = DataParallel<ExportedModel>;

/// How a job's model is called on a batch, and how its loss comes about.
class Criterion {
 public:
  virtual ~Criterion() = default;

  [[nodiscard]] virtual SupervisedEngine trainer(const Model& model, Optimizer& optimizer,
                                                 const TrainerOptions& options) const = 0;

  /// With the metric "loss", and "accuracy" if the predictions are scores for classes.
  [[nodiscard]] virtual SupervisedEngine evaluator(const Model& model, const EvaluatorOptions& options) const = 0;

  /// With a row for each sample. The batch may lack targets.
  [[nodiscard]] virtual at::Tensor predictions(const Model& model, const Batch& batch) const = 0;
};

/// That of the key `loss`. A task without that key has cross entropy.
std::unique_ptr<Criterion> criterion_of(const Job& job, const Prepared& prepared);

}  // namespace lockstep::jobs
