#pragma once

// The library's objects that a filled job's keys stand for.

#include <memory>

#include <lockstep/handlers/schedulers/schedule.h>
#include <lockstep/jobs/criterion.h>

namespace lockstep::jobs {

DataLoader<Batch> training_batches(const World& world, const Job& job, const Samples& samples);
DataLoader<Batch> batches_in_order(const World& world, const Job& job, const Samples& samples);

Model model_to_train(const World& world, const Job& job, const Prepared& prepared);

/// The elements of its parameters that are not frozen.
int64_t count_trained(const ExportedModel& model);

/// Biases and norms do not decay, and a new head has its own rate.
std::unique_ptr<Optimizer> optimizer_of(const Job& job, const Prepared& prepared, const Model& model);

/// Those of the whole run, which ends at the first of its limits.
int64_t count_steps(const Job& job, int64_t steps_in_epoch);

/// The factor on the learning rates.
Schedule schedule_of(const Job& job, int64_t steps);

}  // namespace lockstep::jobs
