#pragma once

#include <filesystem>
#include <map>
#include <string>

#include <lockstep/core/file.h>

namespace lockstep::detail {

struct JobAttempt {
  std::string job_id;
  bool is_restart = false;
};

/// What a Logger keeps in `FOLDER/.logger` to continue its run in another process. That is not in checkpoints, so they
/// can be resumed with other trackers, or none.
class RunFolder {
 public:
  using Notes = std::map<std::string, std::string>;

  /// Locks the folder. It continues the run that is recorded there if `resume` is set, or if the launcher has restarted
  /// the job that began it. Otherwise it records a new one.
  RunFolder(const std::filesystem::path& folder, bool resume, const JobAttempt& attempt);

  /// For a new run that logs nowhere, so that resuming it later does not continue an older one.
  static void forget_run(const std::filesystem::path& folder);

  [[nodiscard]] const std::string& run_id() const { return run_id_; }
  [[nodiscard]] double start_time() const { return start_time_; }

  /// A file of one tracker, for this run.
  [[nodiscard]] std::filesystem::path file(const std::string& name) const { return path_ / run_id_ / name; }

  static Notes read_notes(const std::filesystem::path& path);
  static void write_notes(const std::filesystem::path& path, const Notes& notes);

 private:
  std::filesystem::path path_;
  Descriptor lock_;
  std::string run_id_;
  double start_time_ = 0;
};

}  // namespace lockstep::detail
