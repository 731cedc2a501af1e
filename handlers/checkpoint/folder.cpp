#include <lockstep/handlers/checkpoint/folder.h>

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <map>
#include <random>
#include <set>

#include <lockstep/core/log.h>

namespace lockstep::detail {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kLockName = ".lock";

/// Hiding it first means that no kill leaves half a checkpoint in view.
void remove_checkpoint(const fs::path& checkpoint) {
  const fs::path hidden = checkpoint.parent_path() / concat(kPartialPrefix, checkpoint.filename().string());
  std::error_code error;
  fs::rename(checkpoint, hidden, error);
  if (!error) fs::remove_all(hidden, error);
  if (error) log::warning("could not remove the old checkpoint ", quote(checkpoint.string()), ": ", error.message());
}

std::optional<Manifest> manifest_if_sound(const fs::path& checkpoint) {
  try {
    return fs::exists(checkpoint / kDamageNote) ? std::nullopt : std::optional(read_manifest(checkpoint));
  } catch (const std::exception&) {
    return std::nullopt;
  }
}

}  // namespace

CheckpointFolder::CheckpointFolder(fs::path path) : path_(std::move(path)) {
  prepare_folder(path_);
  lock();
  for (const fs::directory_entry& entry : fs::directory_iterator(path_)) {
    std::error_code ignored;
    if (entry.path().filename().string().starts_with(concat(kPartialPrefix, "checkpoint-")))
      fs::remove_all(entry.path(), ignored);
  }
}

void CheckpointFolder::lock() {
  lock_ = Descriptor(open((path_ / kLockName).c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666));
  if (!lock_) fail_with_errno("cannot write to the checkpoint folder ", quote(path_.string()));
  const Lock outcome = lock_exclusively(lock_);
  if (outcome == Lock::Busy)
    fail("another job is using the checkpoint folder ", quote(path_.string()), ". End it, or choose another folder");
  if (outcome == Lock::Unsupported)
    log::warning("the file system of ", quote(path_.string()),
                 " has no locks, so a second job there would go unnoticed");
}

std::string CheckpointFolder::owner_of(const fs::path& folder) {
  return first_line_of(folder / kLockName);
}

void CheckpointFolder::set_owner(const std::string& job_id) const {
  // One write in place, since the lock belongs to this very file. Only the first line counts.
  const std::string line = job_id + '\n';
  if (pwrite(lock_.get(), line.data(), line.size(), 0) < 0) {
    log::warning("cannot write to ", quote((path_ / kLockName).string()), ": ", std::generic_category().message(errno));
  }
}

fs::path CheckpointFolder::next_path(int64_t iteration) const {
  const std::vector<CheckpointEntry> entries = list_checkpoints(path_);
  return path_ / checkpoint_name(entries.empty() ? 1 : entries.front().serial + 1, iteration);
}

void CheckpointFolder::prune(int64_t keep_last, int64_t keep_best) const {
  std::set<int64_t> kept_iterations;
  std::set<fs::path> unwanted;
  for (const CheckpointEntry& entry : list_checkpoints(path_)) {
    const std::optional<Manifest> manifest = manifest_if_sound(entry.path);
    if (!manifest) continue;
    if (std::ssize(kept_iterations) >= keep_last || !kept_iterations.insert(manifest->iteration).second)
      unwanted.insert(entry.path);
  }
  const std::vector<fs::path> ranked = rank_by_score(path_);
  for (int64_t place = 0; place < std::min(keep_best, std::ssize(ranked)); ++place) unwanted.erase(ranked[place]);
  for (const fs::path& checkpoint : unwanted) remove_checkpoint(checkpoint);
}

std::string draft_name() {
  std::random_device random;
  return concat(kPartialPrefix, "checkpoint-", std::hex, random(), random());
}

std::vector<fs::path> rank_by_score(const fs::path& folder) {
  std::optional<bool> lower_is_better;
  std::map<std::tuple<bool, double, int64_t>, fs::path> by_merit;
  for (const CheckpointEntry& entry : list_checkpoints(folder)) {
    const std::optional<Manifest> manifest = manifest_if_sound(entry.path);
    if (!manifest || !manifest->score) continue;
    if (!lower_is_better) lower_is_better = manifest->lower_is_better;
    const double cost = manifest->lower_is_better ? *manifest->score : -*manifest->score;
    by_merit[{manifest->lower_is_better != lower_is_better, cost, entry.serial}] = entry.path;
  }
  std::vector<fs::path> ranked;
  ranked.reserve(by_merit.size());
  for (const auto& [merit, path] : by_merit) ranked.push_back(path);
  return ranked;
}

}  // namespace lockstep::detail
