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

/// Writes report.html, and then summary.json.
void write_summary(const Job& job, const Json& summary, const std::vector<Mistake>& mistakes);

Json read_summary(const RunFolder& run);

/// Lets the task complete a finished run, if it has anything left to do. One process calls it, and it may take long.
void complete_run(const Job& job, const Prepared& prepared, const Python& python);

/// A finished run's scores, and where its results are.
std::string describe_result(const RunFolder& run);

}  // namespace lockstep::jobs
