// Any model, on arrays.

#include <algorithm>

#include <lockstep/data/splits.h>
#include <lockstep/formats/safetensors.h>
#include <lockstep/jobs/tasks/arrays/matching.h>
#include <lockstep/jobs/tasks/arrays/trial.h>

namespace lockstep::jobs {
namespace {

constexpr double kUsualShareOfRows = 0.1;

/// Data that has a part for validation stands for that part.
Arrays arrays_to_score(const std::filesystem::path& path) {
  const ArrayParts parts = array_parts_of(path);
  return Arrays(parts.validation.value_or(parts.train));
}

/// Nothing if they are a share of the training data.
std::optional<Arrays> validation_arrays(const Job& job) {
  const ArrayParts parts = array_parts_of(job.path("data"));
  if (!job.has("validation")) return parts.validation ? std::optional(Arrays(*parts.validation)) : std::nullopt;
  if (job.at("validation").is_number()) return std::nullopt;
  return arrays_to_score(job.path("validation"));
}

/// The rows to train on, and those to validate on.
std::vector<std::vector<int64_t>> split_rows(const Job& job, const ArrayRows& rows) {
  const double share = job.find<double>("validation").value_or(kUsualShareOfRows);
  auto parts = stratified_split(rows.labels(), {1 - share, share}, job.get<uint64_t>("seed"));
  if (parts[0].empty() || parts[1].empty()) {
    job.refuse("data", c10::str("its ", rows.size(), " rows are too few to hold out a share of ", share,
                                ". Give 'validation' another share, or a path"));
  }
  return parts;
}

std::optional<LossFile> loss_file_of(const Job& job) {
  if (!job.has("loss") || !job.path("loss").is_absolute()) return std::nullopt;
  return LossFile(job.path("loss"));
}

/// The job's own file, or else one that Python exports on the first rows.
std::filesystem::path exported_file(const Job& job, const Arrays& arrays, const std::optional<LossFile>& loss,
                                    const Prepared& prepared, const Python& python) {
  const auto model = job.get<std::string>("model");
  if (model.ends_with(".pt2")) return job.path("model");
  if (model.find(".py:") == std::string::npos)
    job.refuse("model", "this task needs a .pt2 file, or a function that returns a module, as in model.py:build");
  Safetensors example;
  for (const auto& [name, array] : arrays.by_name) example.tensors[name] = array.values.slice(0, 0, 4);
  const std::filesystem::path file = prepared.folder / "example.safetensors";
  save_safetensors(file, example);
  Json request{{"model", model}, {"seed", job.at("seed")}, {"example", file}, {"loss_fields", Json::array()}};
  request["own_loss"] = job.find<std::string>("loss").value_or("own") == "own";
  for (size_t place = 2; loss && place < loss->inputs().size(); ++place)
    request["loss_fields"].push_back(loss->inputs()[place].name);
  python("export", request, prepared.folder);
  remove(file);
  return prepared.model_file();
}

Json notes_on(const Json& facts, const ArrayRows& rows, int64_t training, int64_t validation,
              const std::optional<Arrays>& held_out) {
  const std::string loss = facts["loss"];
  Json notes;
  notes.push_back(
      c10::str("There are ", training, " rows to train on, and ", validation, " to validate on",
               held_out ? " in " + quote(held_out->path.filename().string()) : "", ". The loss is ",
               loss == "own"    ? "the model's own"
               : loss == "file" ? "that of the file"
                                : loss,
               facts.contains("classes") ? c10::str(", over ", facts["classes"].size(), " classes.") : "."));
  for (const auto& [column, array] : rows.sources()) {
    if (!c10::isIntegralType(array.values.scalar_type(), true) || !c10::isFloatingType(column.type)) continue;
    notes.push_back("The whole numbers of " + quote(column.array) + " are taken as real ones, without any scaling.");
  }
  return notes;
}

class Supervised final : public Task {
 public:
  [[nodiscard]] std::vector<Key> keys() const override {
    return {{"loss",
             Key::Kind::NameOrPath,
             Key::Changes::Preparation,
             "What to minimise: one of these (own: the model returns it), or a .pt2 file of predictions and targets",
             {},
             {"mse", "l1", "cross_entropy", "own"}}};
  }

  [[nodiscard]] Json prepare(const Job& job, const std::filesystem::path& folder, const Python& python) const override {
    const ArrayParts parts = array_parts_of(job.path("data"));
    const Arrays arrays(parts.train);
    const std::optional<Arrays> held_out = validation_arrays(job);
    const std::optional<LossFile> loss = loss_file_of(job);

    Prepared prepared{folder};
    const std::filesystem::path file = exported_file(job, arrays, loss, prepared, python);
    const ExportedModel model(file);
    model.eval();
    Json& facts = prepared.facts = match_arrays(job, model, loss, arrays);
    if (file != prepared.model_file()) copy_file(file, prepared.model_file());
    if (loss) copy_file(job.path("loss"), folder / "loss.pt2");
    create_directory(folder / "model");

    const std::unique_ptr<Objective> objective = objective_of(prepared);
    const Trial trial(model, objective.get());
    const ArrayRows rows(facts["columns"], arrays, /*is_labelled=*/true);
    trial.check(rows, /*training=*/true);
    if (facts["loss"] == "cross_entropy") trial.check_logits(rows, facts.value("class_dim", 1));
    if (loss) trial.check_shares(rows, *loss);
    if (held_out) trial.check(ArrayRows(facts["columns"], *held_out, /*is_labelled=*/true), /*training=*/false);

    const int64_t training = open(job, prepared, Split::Train)->size();
    facts["notes"] = notes_on(facts, rows, training, open(job, prepared, Split::Validation)->size(), held_out);
    if (held_out && equivalent(held_out->path, arrays.path))
      facts["notes"].push_back("The validation data is the training data, so the scores say nothing of new data.");
    // A small table needs many epochs for the few thousand steps that train a model from scratch.
    constexpr int64_t kBatchSize = 64, kSteps = 2000;
    facts["defaults"].update(
        {{"batch_size", kBatchSize}, {"epochs", std::clamp<int64_t>(kSteps * kBatchSize / training, 10, 200)}});
    if (!parts.validation) facts["defaults"]["validation"] = kUsualShareOfRows;
    return facts;
  }

  [[nodiscard]] std::unique_ptr<Samples> open(const Job& job, const Prepared& prepared, Split split) const override {
    const std::optional<Arrays> held_out = validation_arrays(job);
    const ArrayRows rows(
        prepared.facts.at("columns"),
        held_out && split == Split::Validation ? *held_out : Arrays(array_parts_of(job.path("data")).train),
        /*is_labelled=*/true);
    return samples_of(rows,
                      held_out ? row_numbers(0, rows.size()) : split_rows(job, rows)[split == Split::Train ? 0 : 1]);
  }

  [[nodiscard]] std::unique_ptr<Samples> read(const Job& /*job*/, const Prepared& prepared, const NewData& data,
                                              const Python& /*python*/) const override {
    if (data.sources.size() != 1)
      throw Error("give one folder or file of arrays, not ", data.sources.size(),
                  ". For several inputs, give their folder");
    const ArrayRows rows(prepared.facts.at("columns"), arrays_to_score(data.sources[0]), data.is_labelled);
    const std::unique_ptr<Objective> objective = data.is_labelled ? objective_of(prepared) : nullptr;
    Trial(ExportedModel(prepared.model_file()), objective.get()).check(rows, /*training=*/false);
    return samples_of(rows, row_numbers(0, rows.size()));
  }
};

}  // namespace

const Task& supervised() {
  static const Supervised task;
  return task;
}

}  // namespace lockstep::jobs
