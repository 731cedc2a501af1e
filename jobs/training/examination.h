#pragma once

#include <memory>
#include <ostream>

#include <lockstep/jobs/criterion.h>
#include <lockstep/jobs/report/report.h>

namespace lockstep::jobs {

struct Findings {
  Json scores = {};  ///< Under the summary's names.
  std::vector<Mistake> mistakes = {};
};

/// Looks at a model's predictions sample by sample, and keeps a few numbers of each. Both are collectives, whose
/// results are on rank 0.
class Examiner {
 public:
  virtual ~Examiner() = default;

  /// `metrics` are the evaluator's on these samples, or empty if they are not known.
  [[nodiscard]] virtual Findings examine(const Samples& samples, const Json& metrics) const = 0;

  /// Writes the columns input, prediction and score.
  virtual void tabulate(const Samples& samples, std::ostream& csv) const = 0;
};

/// Its arguments must outlive it.
std::unique_ptr<Examiner> examiner_of(const Job& job, const Prepared& prepared, const Model& model,
                                      const Criterion& criterion);

}  // namespace lockstep::jobs
