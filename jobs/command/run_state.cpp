#include <lockstep/jobs/command/run_state.h>

#include <lockstep/core/digest.h>
#include <lockstep/core/file.h>
#include <lockstep/formats/checkpoint_format.h>
#include <lockstep/jobs/command/run_lock.h>
#include <lockstep/jobs/command/values.h>
#include <lockstep/jobs/training/results.h>

namespace lockstep::jobs {
namespace {

namespace fs = std::filesystem;

/// Raise it when a task can no longer read what an earlier release has prepared.
constexpr int kPreparedFormat = 1;
constexpr const char* kRecordName = "prepared.json";
constexpr std::string_view kJobFileMark = "# lockstep writes this file anew when its run starts. It had the ";

bool is_same_setting(const Json& then, const Json& now) {
  if (!then.is_object() || !(now.is_object() || now.is_string())) return then == now;
  if (now.contains("checksum")) return then.value("checksum", "") == now.value("checksum", "");
  // A model's folder that is absent has been taken for a name on the Hub.
  return then.at("name") == (now.is_object() ? now.at("name") : Json(fs::path(word_for(now)).filename().string()));
}

std::string phrase_for(const Json& value) {
  return value.is_null() ? "not set" : printable(word_for(value.is_object() ? value.at("name") : value));
}

bool has_saved_work(const RunFolder& run) {
  if (exists(run.summary())) return true;
  std::error_code absent;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(run.checkpoints(), absent)) {
    const std::string folder = entry.path().parent_path().filename();
    if (entry.path().filename() == detail::kManifestName && !folder.starts_with(detail::kPartialPrefix)) return true;
  }
  return false;
}

/// An edited one is ours only beside its run, and not as a copy that the user has made into a job of their own.
bool is_our_job_file(const RunFolder& run, bool has_record) {
  const std::string mark = detail::first_line_of(run.job());
  if (!mark.starts_with(kJobFileMark)) return false;
  if (has_record) return true;
  const std::string text = read_file(run.job(), UINT32_MAX);
  return mark.ends_with(Digest().add(text.substr(text.find('\n') + 1)).text());
}

}  // namespace

std::optional<RunRecord> RunRecord::of(const RunFolder& run) {
  const fs::path file = run.prepared() / kRecordName;
  if (!exists(file)) return std::nullopt;
  try {
    return parse(read_file(file, UINT32_MAX));
  } catch (const std::exception& error) {
    throw Error("cannot use ", quote(shown_path(file)), ": ", error.what(), ". Choose another out");
  }
}

RunRecord RunRecord::parse(const std::string& text) {
  const Json json = Json::parse(text);
  if (json.at("format") != kPreparedFormat) throw Error("another release of Lockstep has prepared it");
  return {json.at("preparation"), json.at("training"), json.at("facts")};
}

std::string RunRecord::text() const {
  const Json json{{"format", kPreparedFormat}, {"preparation", preparation}, {"training", training}, {"facts", facts}};
  return json.dump(1, ' ', false, Json::error_handler_t::replace) + '\n';
}

void RunRecord::write(const fs::path& folder) const {
  write_file(folder / kRecordName, text());
}

std::vector<std::string> changed_keys(const Json& then, const Json& now) {
  Json both = then;
  both.update(now);
  std::vector<std::string> changes;
  for (const auto& [key, value] : both.items()) {
    const Json before = then.value(key, Json());
    const Json after = now.value(key, Json());
    if (is_same_setting(before, after)) continue;
    changes.push_back(phrase_for(before) == phrase_for(after) ||
                              (before.contains("checksum") && after.contains("checksum"))
                          ? key + " had other contents"
                          : detail::concat(key, " was ", phrase_for(before), " and is now ", phrase_for(after)));
  }
  return changes;
}

Prepared prepared_in(const RunFolder& run) {
  std::optional<RunRecord> record = RunRecord::of(run);
  if (!record) throw Error("there is no ", quote(shown_path(run.prepared() / kRecordName)));
  return {run.prepared(), std::move(record->facts)};
}

bool is_run_folder(const RunFolder& run) {
  std::error_code unknown;
  return exists(run.prepared() / kRecordName, unknown) || exists(RunLock::file_in(run), unknown);
}

bool is_finished_run(const RunFolder& run) {
  return exists(run.summary()) && exists(trained_weights_in(run, prepared_in(run)));
}

void protect_users_files(const RunFolder& run) {
  const bool has_record = exists(run.prepared() / kRecordName);
  const bool has_trained = has_record && has_saved_work(run);
  const std::vector<std::pair<fs::path, bool>> is_ours{{run.job(), is_our_job_file(run, has_record)},
                                                       {run.prepared(), has_record},
                                                       {run.checkpoints(), has_record},
                                                       {run.model(), has_trained},
                                                       {run.report(), has_trained},
                                                       {run.summary(), has_trained}};
  for (const auto& [path, ours] : is_ours) {
    if (ours || !exists(path) || (is_directory(path) && fs::is_empty(path))) continue;
    throw Error("the run would overwrite ", quote(shown_path(path)), ", which is not known to be its own. ",
                "Choose another out, or move that away");
  }
}

void protect_saved_run(const RunFolder& run, const std::vector<std::string>& changes) {
  if (changes.empty() || !has_saved_work(run)) return;
  const bool has_loadable_model = exists(run.model() / "config.json") || exists(run.model() / "adapter_config.json");
  throw Error(quote(shown_path(run.root)), " holds the work of another job: ", detail::join(changes, "; "),
              ". Choose another out",
              has_loadable_model ? ", with model=" + shown_path(run.model()) + " to go on from its weights" : "",
              ". Or undo the change, or remove that folder");
}

void write_job_file(const Job& job, const RunFolder& run) {
  const std::string yaml = job.to_yaml(run.root);
  write_file(run.job(), detail::concat(kJobFileMark, Digest().add(yaml).text(), '\n', yaml));
}

}  // namespace lockstep::jobs
