#pragma once

#include <lockstep/jobs/tasks/arrays/columns.h>
#include <lockstep/jobs/tasks/arrays/loss_file.h>
#include <lockstep/jobs/tasks/arrays/objective.h>

namespace lockstep::jobs {

/// Finds the mistakes in arrays before a run does, and names their file and row. It reads every value, and runs the
/// model on the first rows and on the doubtful ones.
class Trial {
 public:
  /// Without `objective`, the rows are only to be predicted.
  Trial(ExportedModel model, const Objective* objective) : model_(std::move(model)), objective_(objective) {}

  /// Leaves the model in evaluation mode.
  void check(const ArrayRows& rows, bool training) const;

  /// Throws if the model ends in a softmax, which cross entropy would apply a second time.
  void check_logits(const ArrayRows& rows, int64_t class_dim) const;

  /// Checks on all rows that the loss can be put together from the shares of a batch.
  void check_shares(const ArrayRows& rows, const LossFile& loss) const;

 private:
  /// Whether the result and the gradients are finite. `where` names the rows if the model or the loss fails.
  bool run(const Batch& batch, const std::string& where, bool with_gradients) const;

  ExportedModel model_;
  const Objective* objective_;
};

}  // namespace lockstep::jobs
