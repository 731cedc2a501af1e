#pragma once

#include <string>
#include <vector>

#include <lockstep/jobs/task.h>

namespace lockstep::jobs {

/// One of the validation samples on which the model did worst.
struct Mistake {
  std::string name;
  Exhibit exhibit;

  /// Classes, or numbers as text.
  std::string target;
  std::string prediction;

  /// The probability that the model gave its wrong class. Without classes, the mean absolute error.
  double size = 0;
};

/// A page that needs no network and runs no script. `summary` is that of summary.json, and `mistakes` has the worst
/// first.
std::string report_page(const Job& job, const Json& summary, const std::vector<Mistake>& mistakes);

}  // namespace lockstep::jobs
