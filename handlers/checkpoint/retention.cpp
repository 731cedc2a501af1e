#include <lockstep/handlers/checkpoint/retention.h>

#include <ranges>

#include <lockstep/core/log.h>
#include <lockstep/handlers/checkpoint/folder.h>

namespace lockstep::detail {
namespace {

namespace fs = std::filesystem;

/// Hiding it first means that no kill leaves half a checkpoint in view.
void remove_checkpoint(const fs::path& checkpoint) {
  const fs::path hidden = checkpoint.parent_path() / concat(kPartialPrefix, checkpoint.filename().string());
  std::error_code error;
  fs::rename(checkpoint, hidden, error);
  if (!error) fs::remove_all(hidden, error);
  if (error && error != std::errc::no_such_file_or_directory)
    log::warning("could not remove the old checkpoint ", quote(checkpoint.string()), ": ", error.message());
}

std::optional<Manifest> manifest_if_sound(const fs::path& checkpoint) {
  try {
    return fs::exists(checkpoint / kDamageNote) ? std::nullopt : std::optional(read_manifest(checkpoint));
  } catch (const std::exception&) {
    return std::nullopt;
  }
}

double cost_of(double score, bool lower_is_better) {
  return lower_is_better ? score : -score;
}

}  // namespace

void Retention::prune(const CheckpointEntry& newest, const Manifest& manifest) {
  if (!kept_.empty()) return admit(newest, manifest);
  const std::vector<CheckpointEntry> entries = list_checkpoints(newest.path.parent_path());
  for (const CheckpointEntry& entry : std::views::reverse(entries)) {
    if (const std::optional<Manifest> sound = manifest_if_sound(entry.path)) admit(entry, *sound);
  }
}

void Retention::admit(const CheckpointEntry& entry, const Manifest& manifest) {
  kept_[entry.serial] = {entry.path, manifest.iteration, manifest.score.has_value()};
  const auto leave_last = [this](int64_t serial) {
    last_.erase(serial);
    last_by_iteration_.erase(kept_.at(serial).iteration);
    remove_unless_wanted(serial);
  };
  if (last_by_iteration_.contains(manifest.iteration)) leave_last(last_by_iteration_.at(manifest.iteration));
  last_.insert(entry.serial);
  last_by_iteration_[manifest.iteration] = entry.serial;
  if (std::ssize(last_) > rule_.last) leave_last(*last_.begin());

  if (!manifest.score || rule_.best == 0 || manifest.lower_is_better != rule_.lower_is_better) return;
  best_.emplace(cost_of(*manifest.score, manifest.lower_is_better), entry.serial);
  if (std::ssize(best_) <= rule_.best) return;
  const int64_t worst = best_.extract(std::prev(best_.end())).value().second;
  kept_.at(worst).is_kept_for_score = false;
  remove_unless_wanted(worst);
}

void Retention::remove_unless_wanted(int64_t serial) {
  if (last_.contains(serial) || kept_.at(serial).is_kept_for_score) return;
  remove_checkpoint(kept_.at(serial).path);
  kept_.erase(serial);
}

std::vector<fs::path> rank_by_score(const fs::path& folder) {
  std::optional<bool> lower_is_better;
  std::map<std::tuple<bool, double, int64_t>, fs::path> by_merit;
  for (const CheckpointEntry& entry : list_checkpoints(folder)) {
    const std::optional<Manifest> manifest = manifest_if_sound(entry.path);
    if (!manifest || !manifest->score) continue;
    if (!lower_is_better) lower_is_better = manifest->lower_is_better;
    const double cost = cost_of(*manifest->score, manifest->lower_is_better);
    by_merit[{manifest->lower_is_better != lower_is_better, cost, entry.serial}] = entry.path;
  }
  std::vector<fs::path> ranked;
  ranked.reserve(by_merit.size());
  for (const auto& [merit, path] : by_merit) ranked.push_back(path);
  return ranked;
}

}  // namespace lockstep::detail
