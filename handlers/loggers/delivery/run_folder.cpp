#include <lockstep/handlers/loggers/delivery/run_folder.h>

#include <fcntl.h>
#include <sys/file.h>

#include <lockstep/core/error.h>
#include <lockstep/core/log.h>
#include <lockstep/handlers/loggers/formats/json.h>
#include <lockstep/handlers/loggers/formats/names.h>
#include <lockstep/handlers/loggers/formats/times.h>

namespace lockstep::detail {

namespace fs = std::filesystem;

namespace {

constexpr int kFormat = 1;
constexpr const char* kSubfolder = ".logger";
constexpr const char* kRunFile = "run.json";

/// The id becomes part of paths, and of one that is removed.
bool is_run_id(const std::string& text) {
  return !text.empty() && text == slug(text, 64);
}

}  // namespace

RunFolder::RunFolder(const fs::path& folder, bool resume, const JobAttempt& attempt) : path_(folder / kSubfolder) {
  prepare_folder(path_);
  lock_ = Descriptor(open((path_ / "lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666));
  // Some network file systems have no locks, which is no reason to stop.
  if (lock_ && flock(lock_.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
    fail("another Logger is writing to ", quote(folder.string()), ". Give each one a folder of its own");

  const Json saved = json_object(contents_of(path_ / kRunFile));
  const std::string saved_id = text_at(saved, "/id");
  const bool is_usable =
      is_run_id(saved_id) && saved.value("format", Json()) == kFormat && saved.value("start_time", Json()).is_number();
  const bool is_own = attempt.is_restart && !attempt.job_id.empty() && text_at(saved, "/job") == attempt.job_id;
  if (is_usable && (resume || is_own)) {
    run_id_ = saved_id;
    start_time_ = saved.at("start_time");
    return;
  }
  if (resume) log::info("There is no logged run in ", quote(folder.string()), " to continue, so a new one starts");
  start_time_ = wall_time();
  run_id_ = format_time(start_time_, "%Y%m%d-%H%M%S-") + random_hex(6);
  write_file(path_ / kRunFile,
             json_text({{"format", kFormat}, {"id", run_id_}, {"start_time", start_time_}, {"job", attempt.job_id}}));
  std::error_code ignored;
  if (is_usable) fs::remove_all(path_ / saved_id, ignored);
}

void RunFolder::forget_run(const fs::path& folder) {
  std::error_code ignored;
  fs::remove(folder / kSubfolder / kRunFile, ignored);
}

RunFolder::Notes RunFolder::read_notes(const fs::path& path) {
  const Json saved = json_object(contents_of(path));
  Notes notes;
  for (const auto& [key, value] : saved.items()) {
    if (value.is_string()) notes[key] = value;
  }
  return notes;
}

void RunFolder::write_notes(const fs::path& path, const Notes& notes) {
  write_file(path, json_text(notes));
}

}  // namespace lockstep::detail
