#include <lockstep/jobs/training/results.h>

#include <lockstep/core/file.h>
#include <lockstep/core/log.h>
#include <lockstep/formats/weights.h>
#include <lockstep/jobs/run_folder.h>

namespace lockstep::jobs {

void write_model(const Job& job, const Prepared& prepared, const Model& model) {
  namespace fs = std::filesystem;
  const RunFolder run{job.path("out")};
  if (exists(run.model()) && !fs::is_empty(run.model())) {  // The user may have made it since the run began.
    fs::path aside = run.model();
    while (exists(aside)) aside += ".former";
    fs::rename(run.model(), aside);
    log::warning("there already was a ", quote(shown_path(run.model())), ", which is now ", quote(shown_path(aside)));
  }
  replace_folder(run.model(), [&](const fs::path& folder) {
    if (exists(prepared.folder / "model")) fs::copy(prepared.folder / "model", folder, fs::copy_options::recursive);
    save_weights(model, folder / run.weights().filename());
  });
}

void write_summary(const Job& job, const Json& summary, const std::vector<Mistake>& mistakes) {
  const RunFolder run{job.path("out")};
  write_file(run.report(), report_page(job, summary, mistakes));
  write_file(run.summary(), summary.dump(2, ' ', false, Json::error_handler_t::replace) + '\n');
}

}  // namespace lockstep::jobs
