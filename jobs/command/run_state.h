#pragma once

// What a run's folder holds, and whose it is.

#include <optional>
#include <string>
#include <vector>

#include <lockstep/jobs/run_folder.h>
#include <lockstep/jobs/task.h>

namespace lockstep::jobs {

/// The file prepared/prepared.json, which tells what job the folder is for. Users edit job.yaml, so that cannot.
struct RunRecord {
  /// The keys that change the preparation, defaults too. A path is an object with its last name and a checksum.
  Json preparation = Json::object();

  /// Those that change the training.
  Json training = Json::object();

  Json facts = Json::object();

  static std::optional<RunRecord> of(const RunFolder& run);
  static RunRecord parse(const std::string& text);
  [[nodiscard]] std::string text() const;
  void write(const std::filesystem::path& folder) const;
};

/// A phrase for each key in which two sections of records differ. A source that is absent now counts by its name.
std::vector<std::string> changed_keys(const Json& then, const Json& now);

/// It needs a record.
Prepared prepared_in(const RunFolder& run);

bool is_run_folder(const RunFolder& run);
bool is_finished_run(const RunFolder& run);

/// Throws if a run would replace anything in the folder that no run has written.
void protect_users_files(const RunFolder& run);

/// Throws if there are `changes`, and the folder has a checkpoint or results.
void protect_saved_run(const RunFolder& run, const std::vector<std::string>& changes);

/// With a mark by which it is known for ours.
void write_job_file(const Job& job, const RunFolder& run);

}  // namespace lockstep::jobs
