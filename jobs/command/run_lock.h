#pragma once

#include <string>

#include <lockstep/core/file.h>
#include <lockstep/jobs/run_folder.h>

namespace lockstep::jobs {

/// Keeps other commands out of a run's folder. Of the ranks of one job that see the same folder, one holds it.
class RunLock {
 public:
  /// Throws if another command has it. All ranks of a job pass the same `token`, and no other job has that.
  RunLock(const RunFolder& run, const std::string& token);
  RunLock(const RunLock&) = delete;
  RunLock& operator=(const RunLock&) = delete;

  /// It removes the folders that it has made, if nothing came into them.
  ~RunLock();

  /// False if another rank of the job holds it.
  [[nodiscard]] bool is_held() const { return static_cast<bool>(file_); }

  /// The program that this process becomes will hold it, as will those that it starts.
  void keep_across_exec() const;

  static std::filesystem::path file_in(const RunFolder& run) { return run.root / ".lockstep-lock"; }
  static std::string new_token();

 private:
  RunFolder run_;
  std::filesystem::path existing_;  ///< The run's folder or the nearest one above it, before this made any.
  detail::Descriptor file_;
};

}  // namespace lockstep::jobs
