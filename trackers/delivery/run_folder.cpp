#include <lockstep/trackers/delivery/run_folder.h>

#include <fcntl.h>

#include <algorithm>

#include <lockstep/core/error.h>
#include <lockstep/core/log.h>
#include <lockstep/trackers/delivery/backlog.h>
#include <lockstep/trackers/formats/append_file.h>
#include <lockstep/trackers/formats/json.h>
#include <lockstep/trackers/formats/names.h>
#include <lockstep/trackers/formats/times.h>

namespace lockstep::detail {

namespace fs = std::filesystem;

namespace {

constexpr int kFormat = 1;
constexpr const char* kSubfolder = ".logger";
constexpr const char* kRunFile = "run.json";
constexpr const char* kDescription = "run.description";  // No tracker's file ends like this.

/// The id becomes part of paths, and of one that is removed.
bool is_run_id(const std::string& text) {
  return !text.empty() && text == slug(text, 64);
}

}  // namespace

fs::path SavedRun::file(const std::string& file_name) const {
  return folder / kSubfolder / id / file_name;
}

fs::path SavedRun::undelivered(const std::string& tracker) const {
  return folder / tracker / (id + ".undelivered.jsonl");
}

bool SavedRun::has_undelivered(const std::string& tracker) const {
  return Backlog(undelivered(tracker)).has_files();
}

RunFolder::RunFolder(const fs::path& folder, bool resume, const JobAttempt& attempt) : path_(folder / kSubfolder) {
  prepare_folder(path_);
  lock_ = Descriptor(open((path_ / "lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666));
  if (lock_ && lock_exclusively(lock_) == Lock::Busy)
    fail("another Logger is writing to ", quote(folder.string()), ". Give each one a folder of its own");

  const Json saved = json_object(contents_of(path_ / kRunFile));
  const std::string saved_id = text_at(saved, "/id");
  const bool is_usable =
      is_run_id(saved_id) && saved.value("format", Json()) == kFormat && saved.value("start_time", Json()).is_number();
  const bool is_own = attempt.is_restart && !attempt.job_id.empty() && text_at(saved, "/job") == attempt.job_id;
  current_.folder = folder;
  is_new_ = !is_usable || (!resume && !is_own);
  if (is_new_) {
    if (resume) log::info("There is no logged run in ", quote(folder.string()), " to continue, so a new one starts");
    current_.start_time = wall_time();
    current_.id = format_time(current_.start_time, "%Y%m%d-%H%M%S-") + random_hex(6);
  } else {
    current_.id = saved_id;
    current_.start_time = saved.at("start_time");
  }
  try {
    if (is_new_) {
      forget_run(folder);
      write_file(path_ / kRunFile, json_text({{"format", kFormat},
                                              {"id", current_.id},
                                              {"start_time", current_.start_time},
                                              {"job", attempt.job_id}}));
    }
    prepare_folder(path_ / current_.id);
  } catch (const Error& error) {
    log::warning("a resumed job may start a new logged run: ", error.what());
  }
  find_earlier_runs();
}

void RunFolder::find_earlier_runs() {
  std::error_code ignored;
  for (const fs::directory_entry& state : fs::directory_iterator(path_, ignored)) {
    SavedRun run{.folder = current_.folder, .id = state.path().filename()};
    if (run.id == current_.id || !is_run_id(run.id) || !state.is_directory(ignored)) continue;
    const Json saved = json_object(contents_of(run.file(kDescription)));
    if (!saved.value("start_time", Json()).is_number()) continue;
    if (std::ranges::none_of(fs::directory_iterator(run.folder), [&](const fs::directory_entry& tracker) {
          return run.has_undelivered(tracker.path().filename());
        })) {
      fs::remove_all(state.path(), ignored);
      continue;
    }
    run.start_time = saved.at("start_time");
    run.project = text_at(saved, "/project");
    run.name = text_at(saved, "/name");
    for (const RunStatus status : {RunStatus::Finished, RunStatus::Stopped}) {
      if (text_at(saved, "/status") == to_string(status)) run.status = status;
    }
    earlier_.push_back(std::move(run));
  }
}

void RunFolder::describe(const std::string& project, const std::string& name, RunStatus status) {
  current_.project = project;
  current_.name = name;
  current_.status = status;
  try {
    write_file(current_.file(kDescription), json_text({{"start_time", current_.start_time},
                                                       {"project", project},
                                                       {"name", name},
                                                       {"status", to_string(status)}}));
  } catch (...) {
    log::debug(message_of());
  }
}

void RunFolder::note_destination(const Tracker& tracker) const {
  const fs::path path = current_.destination_file(tracker.name());
  if (first_line_of(path) == tracker.destination()) return;
  try {
    write_file(path, tracker.destination() + '\n');
  } catch (...) {
    log::debug(message_of());
  }
}

void RunFolder::forget_run(const fs::path& folder) {
  std::error_code ignored;
  fs::remove(folder / kSubfolder / kRunFile, ignored);
}

}  // namespace lockstep::detail
