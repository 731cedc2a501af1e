#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include <lockstep/core/file.h>
#include <lockstep/trackers/tracker.h>

namespace lockstep::detail {

struct JobAttempt {
  std::string job_id;
  bool is_restart = false;
};

/// A run of a Logger's folder, with what a later process needs to send its undelivered records.
struct SavedRun {
  std::filesystem::path folder;
  std::string id;
  double start_time = 0;
  std::string project;
  std::string name;
  RunStatus status = RunStatus::Failed;  ///< Until it ends, since it may be killed.

  /// A file of one tracker, for this run.
  [[nodiscard]] std::filesystem::path file(const std::string& file_name) const;

  [[nodiscard]] std::filesystem::path undelivered(const std::string& tracker) const;
  [[nodiscard]] bool has_undelivered(const std::string& tracker) const;

  /// It holds the `destination` that the tracker had when this run last logged to it.
  [[nodiscard]] std::filesystem::path destination_file(const std::string& tracker) const {
    return file(tracker + ".destination");
  }
};

/// What a Logger keeps in `FOLDER/.logger` to continue its run in another process. That is not in checkpoints, so they
/// can be resumed with other trackers, or none.
class RunFolder {
 public:
  /// Locks the folder. It continues the run that is recorded there if `resume` is set, or if the launcher has restarted
  /// the job that began it. Otherwise it records a new one.
  RunFolder(const std::filesystem::path& folder, bool resume, const JobAttempt& attempt);

  /// For a new run that logs nowhere, so that resuming it later does not continue an older one.
  static void forget_run(const std::filesystem::path& folder);

  [[nodiscard]] const SavedRun& current() const { return current_; }
  [[nodiscard]] bool is_new() const { return is_new_; }

  /// The other runs that have undelivered records. The state of the rest is removed.
  [[nodiscard]] const std::vector<SavedRun>& earlier() const { return earlier_; }

  /// Saves these of the current run. A failure is ignored, so that a full disk does not keep the run from ending.
  void describe(const std::string& project, const std::string& name, RunStatus status);

  /// A failure is ignored here too. The run's undelivered records then wait for it to be resumed.
  void note_destination(const Tracker& tracker) const;

 private:
  void find_earlier_runs();

  std::filesystem::path path_;
  Descriptor lock_;
  SavedRun current_;
  std::vector<SavedRun> earlier_;
  bool is_new_ = true;
};

}  // namespace lockstep::detail
