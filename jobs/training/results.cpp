#include <lockstep/jobs/training/results.h>

#include <iomanip>

#include <lockstep/core/file.h>
#include <lockstep/core/log.h>
#include <lockstep/formats/weights.h>

namespace lockstep::jobs {
namespace {

std::string result_file_of(const Prepared& prepared) {
  return prepared.facts.value("/result/file"_json_pointer, "model.safetensors");
}

/// Those of a model that its result holds, by their names there, as a module to save or load.
class ResultWeights {
 public:
  ResultWeights(const Prepared& prepared, const ExportedModel& model) {
    const TensorMap all = weights_of(model);
    if (prepared.facts.contains("result")) {
      for (const auto& [ours, theirs] : prepared.facts["result"].at("names").items())
        tensors_.push_back({theirs.get<std::string>(), all.at(ours)});
    } else {
      for (const auto& [name, tensor] : all) tensors_.push_back({name, tensor});
    }
  }

  [[nodiscard]] const std::vector<NamedTensor>& named_parameters() const { return tensors_; }
  static std::vector<NamedTensor> named_buffers() { return {}; }

 private:
  std::vector<NamedTensor> tensors_;
};

void write_summary(const Job& job, const Results& results) {
  const RunFolder run{job.path("out")};
  write_file(run.report(), report_page(job, results.summary, results.mistakes));
  write_file(run.summary(), results.summary.dump(2, ' ', false, Json::error_handler_t::replace) + '\n');
}

void announce_result(const Job& job, const Json& summary) {
  const auto score = [&](const char* key) { return summary[key].is_number() ? summary[key].get<double>() : NAN; };
  std::ostringstream scores;
  scores << std::setprecision(4) << "loss " << score("validation_loss");
  if (summary.contains("validation_accuracy")) scores << ", accuracy " << score("validation_accuracy");
  const RunFolder run{job.path("out")};
  log::info("The best validation was after step ", summary["best_step"], ": ", scores.str(), ". That model is in ",
            quote(shown_path(run.model())), ", and the report is ", quote(shown_path(run.report())));
}

}  // namespace

std::filesystem::path trained_weights_in(const RunFolder& run, const Prepared& prepared) {
  return (exists(run.merged_adapter()) ? run.merged_adapter() : run.model()) / result_file_of(prepared);
}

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
    save_weights(ResultWeights(prepared, model.module()), folder / result_file_of(prepared));
  });
}

void load_trained_weights(const Job& job, const Prepared& prepared, const ExportedModel& model) {
  load_weights(ResultWeights(prepared, model), trained_weights_in({job.path("out")}, prepared));
}

bool awaits_merge(const Job& job) {
  return job.find<bool>("merge").value_or(false) && !exists(RunFolder{job.path("out")}.merged_adapter());
}

void conclude(const Job& job, const Prepared& prepared, Results results, const Python& python) {
  write_summary(job, results);  // So the run has finished, whatever becomes of the rest.
  try {
    if (const Json more = task_of(job).finish(job, prepared, python); !more.empty()) {
      results.summary.update(more);
      write_summary(job, results);
    }
  } catch (const std::runtime_error& error) {
    if (awaits_merge(job)) {
      throw Error("the run has finished, but its adapter is not merged: ", error.what(),
                  ". The same command again only merges it");
    }
    log::warning("the report lacks the model's answers: ", error.what());
  }
  announce_result(job, results.summary);
}

}  // namespace lockstep::jobs
