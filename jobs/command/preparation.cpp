#include <lockstep/jobs/command/preparation.h>

#include <algorithm>

#include <lockstep/core/log.h>
#include <lockstep/jobs/command/fingerprint.h>
#include <lockstep/jobs/command/python.h>
#include <lockstep/jobs/command/run_state.h>
#include <lockstep/jobs/command/values.h>
#include <lockstep/jobs/training/recipe.h>
#include <lockstep/jobs/training/training.h>
#include <lockstep/models/exported_model.h>
#include <lockstep/trackers/backends/built_in.h>

namespace lockstep::jobs {
namespace {

namespace fs = std::filesystem;

void check_trackers_of(const Job& job) try {
  detail::make_built_in_trackers(job.get<std::string>("log"), {});
} catch (const Error& error) {
  job.refuse("log", error.what());
}

void check_place_of_run(const Job& job) {
  const fs::path out = weakly_canonical(job.path("out"));
  if (exists(out) && !is_directory(out)) job.refuse("out", "it is a file, and a run needs a folder");
  for (const Key& key : job.keys()) {
    if (key.name == "out" || !job.has(key.name)) continue;
    // A name on the Hub would stand for the run's folder as soon as that exists.
    const bool is_name = key.kind == Key::Kind::NameOrPath && key.choices.empty();
    if (is_name && weakly_canonical(absolute(job.path(key.name))) == out)
      job.refuse("out", "it would be taken for the job's " + key.name + ". Give the run a folder of another name");
    if (!is_path_value(key, job.at(key.name))) continue;
    const fs::path within = out.lexically_relative(weakly_canonical(job.path(key.name)));
    if (within == ".") job.refuse("out", "it is also the job's " + key.name + ". Give the run a folder of its own");
    if (*within.begin() != ".." && key.name != "model" && &task_of(job) == &image_classification())
      job.refuse("out", "it lies among the pictures, where it would become a class. Choose a folder outside them");
  }
}

/// A section of the record.
Json keys_that_change(const Job& job, Key::Changes changes) {
  Json section = Json::object();
  for (const Key& key : job.keys()) {
    if (key.changes != changes || !job.has(key.name)) continue;
    Json& value = section[key.name] = job.at(key.name);
    if (!is_path_value(key, value)) continue;
    const std::optional<std::string> checksum = fingerprint_of_source(value, job.path("out"));
    value = {{"name", job.path(key.name).filename().string()}};
    if (checksum) value["checksum"] = *checksum;
  }
  return section;
}

std::vector<std::string> absent_sources_in(const Json& preparation) {
  std::vector<std::string> keys;
  for (const auto& [key, value] : preparation.items()) {
    if (value.is_object() && !value.contains("checksum")) keys.push_back(key);
  }
  return keys;
}

Json with_chosen_defaults(Json preparation, const Job& job, const Json& facts) {
  const Json defaults = facts.value("defaults", Json::object());
  for (const Key& key : job.keys()) {
    if (key.changes == Key::Changes::Preparation && !defaults.value(key.name, Json()).is_null())
      preparation.emplace(key.name, Json(defaults[key.name]));
  }
  return preparation;
}

/// Returns the folder's record if its preparation is this job's. Throws if the job may not have the folder.
std::optional<RunRecord> usable_record(Job job, const Json& preparation, const RunFolder& run) {
  protect_users_files(run);
  std::optional<RunRecord> record = RunRecord::of(run);
  if (!record) return std::nullopt;
  std::vector<std::string> changes =
      changed_keys(record->preparation, with_chosen_defaults(preparation, job, record->facts));
  const bool is_usable = changes.empty();
  if (is_usable) {
    fill_defaults(job, {run.prepared(), record->facts});
  } else {  // Its own defaults are not known yet.
    for (const auto& [key, value] : record->training.items()) job.set_default(key, value);
  }
  std::ranges::copy(changed_keys(record->training, keys_that_change(job, Key::Changes::Training)),
                    std::back_inserter(changes));
  protect_saved_run(run, changes);
  return is_usable ? record : std::nullopt;
}

/// Only a model that is to synchronise its batch norms tells whether it has any.
Json facts_of_model(const Job& job, const fs::path& file, BatchNormMode mode = BatchNormMode::Synchronized) try {
  const ExportedModel model(file, {.batch_norm = mode});
  int64_t parameters = 0;
  for (const at::Tensor& parameter : model.parameters()) parameters += parameter.numel();
  const bool has_batch_norm =
      mode == BatchNormMode::PerRank || model.detail_batch_norm_hook().wants_synchronized_batch_norm();
  return {{"parameters", parameters}, {"trained_parameters", count_trained(model)}, {"has_batch_norm", has_batch_norm}};
} catch (const Error& error) {
  if (mode == BatchNormMode::PerRank) job.refuse("model", error.what());
  return facts_of_model(job, file, BatchNormMode::PerRank);  // It may have one that cannot be synchronised.
}

RunRecord prepare_anew(const Job& job, const Json& preparation, const RunFolder& run) {
  for (const std::string& key : absent_sources_in(preparation))
    job.refuse(key, exists(run.prepared()) ? "there is no such file or folder, and this job needs a new preparation"
                                           : "there is no such file or folder");
  log::info("Preparing ", quote(shown_path(run.root)));
  const auto start = std::chrono::steady_clock::now();
  RunRecord record;
  replace_folder(run.prepared(), [&](const fs::path& folder) {
    const Python python = python_for(
        job, ". To train where there is none, run 'lockstep prepare' on another machine, and copy the run's folder");
    record.facts = task_of(job).prepare(job, folder, python);
    record.facts.update(facts_of_model(job, Prepared{folder}.model_file()));
    record.facts["seconds"] = Seconds(std::chrono::steady_clock::now() - start).count();
    record.preparation = with_chosen_defaults(preparation, job, record.facts);
    record.write(folder);
  });
  return record;
}

void complete_finished_run(Job job, const Prepared& prepared) {
  fill_defaults(job, prepared);
  complete_run(job, prepared, python_for(job));
  write_job_file(job, {job.path("out")});
}

void tell_of_finished_run(const RunFolder& run) {
  log::info("This job has already finished. ", describe_result(run), ". To train it again, choose another out");
}

}  // namespace

void set_up_run(const Job& job, const std::string& token, std::optional<RunLock>& lock) {
  const RunFolder run{job.path("out")};
  check_place_of_run(job);
  task_of(job).check(job);
  const Json preparation = keys_that_change(job, Key::Changes::Preparation);
  const auto is_complete = [&] { return is_finished_run(run) && !task_of(job).is_incomplete(job, read_summary(run)); };
  if (usable_record(job, preparation, run) && is_complete()) return tell_of_finished_run(run);
  check_trackers_of(job);

  lock.emplace(run, token);
  std::optional<RunRecord> record = usable_record(job, preparation, run);  // Another command may have ended meanwhile.
  if (record && is_finished_run(run)) {
    if (!is_complete()) complete_finished_run(job, {run.prepared(), record->facts});
    lock.reset();
    return tell_of_finished_run(run);
  }
  if (!record) record = prepare_anew(job, preparation, run);
  const Prepared prepared{run.prepared(), record->facts};
  Job filled = job;
  fill_defaults(filled, prepared);
  if (const std::vector<std::string> absent = absent_sources_in(preparation); !absent.empty()) {
    // A task refuses to open its samples without a source that it still needs.
    try {
      for (const Split split : {Split::Train, Split::Validation})
        static_cast<void>(task_of(job).open(filled, prepared, split));
    } catch (const Error& error) {
      throw Error(error.what(), ". If the data has moved, name its place with data= or validation=");
    }
    log::info("Going by what was prepared, since this is not here: ", detail::join(absent));
  }
  record->training = keys_that_change(filled, Key::Changes::Training);
  record->write(run.prepared());
  write_job_file(filled, run);
}

}  // namespace lockstep::jobs
