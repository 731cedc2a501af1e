#include <lockstep/jobs/training/results.h>

#include <cmath>
#include <sstream>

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

void write_summary(const Job& job, const Json& summary, const std::vector<Mistake>& mistakes) {
  const RunFolder run{job.path("out")};
  write_file(run.report(), report_page(job, summary, mistakes));
  write_file(run.summary(), summary.dump(2, ' ', false, Json::error_handler_t::replace) + '\n');
}

Json read_summary(const RunFolder& run) {
  Json summary = Json::parse(read_file(run.summary(), UINT32_MAX), nullptr, /*allow_exceptions=*/false);
  if (summary.contains("best_step") && summary.contains("validation_loss")) return summary;
  throw Error(quote(shown_path(run.summary())),
              " is damaged. Remove it, and the run makes it again from its checkpoints");
}

void complete_run(const Job& job, const Prepared& prepared, const Python& python) {
  Json summary = read_summary({job.path("out")});
  if (!task_of(job).is_incomplete(job, summary)) return;
  task_of(job).complete(job, prepared, summary, python);
  write_summary(job, summary, {});
}

std::string describe_result(const RunFolder& run) {
  const Json summary = read_summary(run);
  std::ostringstream text;
  const auto score = [&](const char* key) { return summary[key].is_number() ? summary[key].get<double>() : NAN; };
  text << "The best weights are from step " << summary["best_step"] << ", with validation loss "
       << score("validation_loss");
  if (summary.contains("validation_accuracy")) text << " and accuracy " << score("validation_accuracy");
  text << ". They are in " << quote(shown_path(run.model())) << ", and the report is "
       << quote(shown_path(run.report()));
  return text.str();
}

}  // namespace lockstep::jobs
