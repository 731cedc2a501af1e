#pragma once

#include <filesystem>
#include <string>

#include <lockstep/core/file.h>
#include <lockstep/core/text.h>

namespace lockstep::detail {

/// Keeps other jobs out of a folder of checkpoints while it lives. Its file names the folder's owner, and the process
/// that holds the lock.
class FolderLock {
 public:
  /// Creates the folder if need be. Throws if another process has it. Unless that is known to be alive, it first waits
  /// for up to `patience`, since a file server keeps a dead node's lock until its lease ends.
  FolderLock(const std::filesystem::path& folder, Seconds patience);

  /// The launcher's name for the job that last trained here, by which a restarted job knows its own checkpoints.
  [[nodiscard]] static std::string owner_of(const std::filesystem::path& folder);
  void set_owner(const std::string& job_id);

  /// Throws if another job has taken the folder since, as it can where locks are missing or have lapsed.
  void check_still_held() const;

 private:
  std::filesystem::path path_;
  Descriptor file_;
  bool is_named_ = false;  ///< Whether the file has named this process.
};

}  // namespace lockstep::detail
