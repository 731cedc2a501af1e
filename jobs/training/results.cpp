#include <lockstep/jobs/training/results.h>

#include <lockstep/core/file.h>
#include <lockstep/formats/weights.h>
#include <lockstep/jobs/run_folder.h>

namespace lockstep::jobs {

void write_model(const Job& job, const Prepared& prepared, const Model& model) {
  namespace fs = std::filesystem;
  const RunFolder run{job.path("out")};
  const fs::path draft = run.root / ".partial-model";
  fs::remove_all(draft);
  if (const fs::path beside = prepared.folder / "model"; exists(beside))
    fs::copy(beside, draft, fs::copy_options::recursive);
  save_weights(model, draft / run.weights().filename());
  fs::remove_all(run.model());
  fs::rename(draft, run.model());
}

void write_summary(const Job& job, const Json& summary, const std::vector<Mistake>& mistakes) {
  const RunFolder run{job.path("out")};
  write_file(run.report(), report_page(job, summary, mistakes));
  write_file(run.summary(), summary.dump(2, ' ', false, Json::error_handler_t::replace) + '\n');
}

}  // namespace lockstep::jobs
