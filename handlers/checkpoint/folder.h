#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include <lockstep/core/checkpoint_format.h>
#include <lockstep/core/file.h>
#include <lockstep/distributed/world.h>

namespace lockstep::detail {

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

/// The folder of a job's checkpoints, as this rank names it.
struct SharedFolder {
  std::filesystem::path path;
  bool is_shared = false;  ///< Whether every rank can write to rank 0's. Otherwise only that rank uses it.
  int first_outsider = 0;  ///< If it is not, the first rank that cannot.

  /// A collective, for a folder that rank 0 has made.
  static SharedFolder probe(const World& world, const std::filesystem::path& path);
};

/// The name of the newest whole checkpoint, or nothing if the folder has none. Damaged ones are named, marked and
/// passed over, and it is an error if there are no others. A collective.
std::optional<std::string> newest_whole(const World& world, const SharedFolder& folder);

/// The checkpoints that have a score, best first, and of equals the older. Those that were scored in the other
/// direction than the newest are of another measure, and come last.
std::vector<std::filesystem::path> rank_by_score(const std::filesystem::path& folder);

}  // namespace lockstep::detail
