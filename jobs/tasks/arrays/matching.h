#pragma once

// Decides, from an exported model and the training data, which array goes where and what the loss is.

#include <optional>

#include <lockstep/jobs/tasks/arrays/columns.h>
#include <lockstep/jobs/tasks/arrays/loss_file.h>

namespace lockstep::jobs {

/// The facts "columns" and "loss", the default of that key, and "classes" and "class_dim" if there are any. `file` is
/// the job's loss, if that is one. Throws if the three do not go together, or if an array would go unused.
Json match_arrays(const Job& job, const ExportedModel& model, const std::optional<LossFile>& file,
                  const Arrays& arrays);

}  // namespace lockstep::jobs
