#pragma once

#include <lockstep/jobs/criterion.h>
#include <lockstep/jobs/report/report.h>

namespace lockstep::jobs {

/// Writes model/, which appears only when it is whole. One rank calls it, while the others wait in a collective.
void write_model(const Job& job, const Prepared& prepared, const Model& model);

/// Writes report.html, and then summary.json.
void write_summary(const Job& job, const Json& summary, const std::vector<Mistake>& mistakes);

}  // namespace lockstep::jobs
