#pragma once

#include <lockstep/jobs/criterion.h>
#include <lockstep/jobs/report/report.h>
#include <lockstep/jobs/run_folder.h>

namespace lockstep::jobs {

/// The file that has a finished run's trained weights.
std::filesystem::path trained_weights_in(const RunFolder& run, const Prepared& prepared);

/// Writes model/, which appears only when it is whole. One rank calls it, while the others wait in a collective.
void write_model(const Job& job, const Prepared& prepared, const Model& model);

/// Gives the prepared model the weights that `write_model` has written.
void load_trained_weights(const Job& job, const Prepared& prepared, const ExportedModel& model);

/// Whether the job asks for a merged model, and its folder has none.
bool awaits_merge(const Job& job);

struct Results {
  Json summary;
  std::vector<Mistake> mistakes;
};

/// Writes report.html and summary.json, lets the task finish, and tells the user. One rank calls it, and it may take
/// long.
void conclude(const Job& job, const Prepared& prepared, Results results, const Python& python);

}  // namespace lockstep::jobs
