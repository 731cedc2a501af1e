#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include <lockstep/core/checkpoint_format.h>
#include <lockstep/core/file.h>

namespace lockstep::detail {

/// The file that marks a checkpoint as damaged, and says how.
inline constexpr std::string_view kDamageNote = "DAMAGED.txt";

/// A folder of checkpoints, locked against other jobs for as long as this object lives. Only rank 0 has one.
class CheckpointFolder {
 public:
  /// Creates the folder if need be, and removes what interrupted writes have left there.
  explicit CheckpointFolder(std::filesystem::path path);

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

  /// The launcher's name for the job that last started here, by which a restarted job knows its own checkpoints.
  [[nodiscard]] static std::string owner_of(const std::filesystem::path& folder);
  void set_owner(const std::string& job_id) const;

  [[nodiscard]] std::filesystem::path next_path(int64_t iteration) const;

  /// Keeps the newest checkpoint of each of the last `keep_last` iterations, the `keep_best` with the best scores,
  /// and any that is damaged or cannot be read. Removes the rest.
  void prune(int64_t keep_last, int64_t keep_best) const;

 private:
  void lock();

  std::filesystem::path path_;
  Descriptor lock_;
};

/// A new name for a checkpoint that is being written. A killed job's rank may still be writing under an old one.
std::string draft_name();

/// The checkpoints that have a score, best first, and of equals the older. Those that were scored in the other
/// direction than the newest are of another measure, and come last.
std::vector<std::filesystem::path> rank_by_score(const std::filesystem::path& folder);

}  // namespace lockstep::detail
