#pragma once

// What the commands do once a job is prepared. It is the same for every task.

#include <ostream>

#include <lockstep/jobs/training/results.h>

namespace lockstep::jobs {

/// Gives every key that the job leaves out its default, and throws if the values do not go together.
void fill_defaults(Job& job, const Prepared& prepared);

/// Trains the filled job, from its newest checkpoint if it has one. Rank 0 then writes the model, the report and the
/// summary. A collective.
void train(const World& world, const Job& job, const Prepared& prepared);

/// The scores of a finished run's model, under the names that the summary has for them.
Json evaluate(const World& world, const Job& job, const Prepared& prepared, const Samples& samples);

/// Writes a table of what a finished run's model predicts.
void predict(const World& world, const Job& job, const Prepared& prepared, const Samples& samples, std::ostream& csv);

}  // namespace lockstep::jobs
