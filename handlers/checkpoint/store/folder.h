#pragma once

#include <deque>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <lockstep/distributed/world.h>
#include <lockstep/formats/checkpoint_format.h>
#include <lockstep/handlers/checkpoint/store/folder_lock.h>
#include <lockstep/handlers/checkpoint/store/lineage.h>

namespace lockstep::detail {

/// The file that marks a checkpoint as damaged, and says how.
inline constexpr std::string_view kDamageNote = "DAMAGED.txt";

/// Which checkpoints stay: the newest of each of the `last` iterations, and the `best` by their scores. So do any that
/// are damaged or cannot be read, and any with a score that this rule cannot rank.
struct KeepRule {
  int64_t last = 1;
  int64_t best = 0;  ///< 0 if this job gives no scores.
  bool lower_is_better = false;
};

/// A folder of checkpoints, locked against other jobs for as long as this object lives. Rank 0 has one, as does the
/// keeper of second copies, and uses it from one thread at a time.
class CheckpointFolder {
 public:
  /// Creates the folder if need be, and removes what interrupted writes have left there. Throws if no checkpoint could
  /// be kept there. `patience` is the lock's.
  CheckpointFolder(std::filesystem::path path, KeepRule rule, Seconds patience = {});

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] FolderLock& lock() { return lock_; }

  /// From now on, each save is recorded in this lineage.
  void follow(const Lineage& lineage) { lineage_ = lineage; }

  /// Makes the `draft` of those `receipts` the newest checkpoint.
  CheckpointEntry add(const std::filesystem::path& draft, const Manifest& manifest,
                      const std::vector<std::string>& receipts);

  /// The same for one that the run has just saved, after which older ones may go.
  std::filesystem::path add_and_prune(const std::filesystem::path& draft, const Manifest& manifest,
                                      const std::vector<std::string>& receipts);

 private:
  struct Kept {
    CheckpointEntry entry;
    int64_t iteration;
    std::optional<double> score;
    bool lower_is_better;
  };

  void try_out() const;
  void prune();

  std::filesystem::path path_;
  FolderLock lock_;
  KeepRule rule_;
  std::deque<Kept> kept_;  ///< Newest first. The folder is read once, so a save costs little however many it has.
  std::optional<Lineage> lineage_;
  int64_t latest_serial_ = 0;
};

/// The folder of a job's checkpoints, as one of its ranks sees it.
struct JobFolder {
  World world;
  std::filesystem::path path;
  std::shared_ptr<CheckpointFolder> locked = nullptr;  ///< On rank 0.
  std::optional<int> first_outsider = {};              ///< The first rank that cannot write to rank 0's folder.

  /// If it is not, only rank 0 uses it.
  [[nodiscard]] bool is_shared() const { return !first_outsider; }
};

/// The checkpoints that have a score, best first, and of equals the older. Those that were scored in the other
/// direction than the newest are of another measure, and come last.
std::vector<std::filesystem::path> rank_by_score(const std::filesystem::path& folder);

/// A new name for a checkpoint that is being written. A killed job's rank may still be writing under an old one.
std::string draft_name();

/// As the checkpoint's name gives it, which is there even if the manifest is damaged.
int64_t iteration_in_name(const std::filesystem::path& checkpoint);

}  // namespace lockstep::detail
