#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <lockstep/formats/checkpoint_format.h>
#include <lockstep/handlers/checkpoint/folder_lock.h>
#include <lockstep/handlers/checkpoint/lineage.h>
#include <lockstep/handlers/checkpoint/retention.h>

namespace lockstep::detail {

/// The file that marks a checkpoint as damaged, and says how.
inline constexpr std::string_view kDamageNote = "DAMAGED.txt";

/// A folder of checkpoints, locked against other jobs for as long as this object lives. Only rank 0 has one, and uses
/// it from one thread at a time.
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
  void try_out() const;

  std::filesystem::path path_;
  FolderLock lock_;
  Retention retention_;
  std::optional<Lineage> lineage_;
  int64_t latest_serial_ = 0;
};

/// A new name for a checkpoint that is being written. A killed job's rank may still be writing under an old one.
std::string draft_name();

/// As the checkpoint's name gives it, which is there even if the manifest is damaged.
int64_t iteration_in_name(const std::filesystem::path& checkpoint);

}  // namespace lockstep::detail
