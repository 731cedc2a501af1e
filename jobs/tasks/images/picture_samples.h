#pragma once

#include <memory>

#include <lockstep/jobs/task.h>
#include <lockstep/jobs/tasks/images/picture_set.h>
#include <lockstep/jobs/tasks/images/preprocessing.h>

namespace lockstep::jobs {

/// Augmented as the job's keys say.
std::unique_ptr<Samples> training_samples(PictureSet set, const Preprocessing& preprocessing, const Job& job);

/// As the model's own library would see them. A set without classes gives no targets.
std::unique_ptr<Samples> plain_samples(PictureSet set, const Preprocessing& preprocessing);

}  // namespace lockstep::jobs
