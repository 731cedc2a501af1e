#include <lockstep/handlers/checkpoint/store/folder.h>

#include <cstdio>
#include <random>
#include <ranges>
#include <set>

#include <c10/util/ScopeExit.h>

#include <lockstep/core/log.h>
#include <lockstep/handlers/checkpoint/store/draft.h>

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

CheckpointFolder::CheckpointFolder(fs::path path, KeepRule rule, Seconds patience)
    : path_(std::move(path)), lock_(path_, patience), rule_(rule) {
  for (const fs::directory_entry& entry : fs::directory_iterator(path_)) {
    std::error_code ignored;
    if (entry.path().filename().string().starts_with(concat(kPartialPrefix, "checkpoint-")))
      fs::remove_all(entry.path(), ignored);
  }
  try_out();
  if (const std::vector<CheckpointEntry> entries = list_checkpoints(path_); !entries.empty())
    latest_serial_ = entries.front().serial;
}

/// It does all that a save does, in small.
void CheckpointFolder::try_out() const {
  const fs::path draft = path_ / draft_name();
  const fs::path renamed = path_ / draft_name();
  const auto clean_up = c10::make_scope_exit([&] {
    std::error_code ignored;
    fs::remove_all(draft, ignored);
    fs::remove_all(renamed, ignored);
  });
  try {
    write_file(draft / kManifestName, "{}");
    if (rename(draft.c_str(), renamed.c_str()) != 0) fail_with_errno("cannot rename a folder there");
    sync_folder(path_);
  } catch (const Error& error) {
    fail("no checkpoint could be kept in ", quote(path_.string()), ": ", error.what(),
         ". A save writes files and then renames them and their folder, which many mounts of buckets cannot do. Choose "
         "a folder on a disk or a network file system, and copy checkpoints from there");
  }
}

CheckpointEntry CheckpointFolder::add(const fs::path& draft, const Manifest& manifest,
                                      const std::vector<std::string>& receipts) {
  lock_.check_still_held();
  ++latest_serial_;
  CheckpointEntry entry{path_ / checkpoint_name(latest_serial_, manifest.iteration), latest_serial_};
  write_manifest(draft, manifest, receipts);
  if (rename(draft.c_str(), entry.path.c_str()) != 0) fail_with_errno("cannot create ", quote(entry.path.string()));
  sync_folder(path_);
  return entry;
}

fs::path CheckpointFolder::add_and_prune(const fs::path& draft, const Manifest& manifest,
                                         const std::vector<std::string>& receipts) {
  const CheckpointEntry entry = add(draft, manifest, receipts);
  if (lineage_) {
    lineage_->iteration = manifest.iteration;
    lineage_->write(path_);
  }
  if (kept_.empty()) {
    for (const CheckpointEntry& older : list_checkpoints(path_)) {
      if (const std::optional<Manifest> sound = manifest_if_sound(older.path))
        kept_.push_back({older, sound->iteration, sound->score, sound->lower_is_better});
    }
  } else {
    kept_.push_front({entry, manifest.iteration, manifest.score, manifest.lower_is_better});
  }
  prune();
  return entry.path;
}

void CheckpointFolder::prune() {
  std::set<int64_t> last_iterations;
  std::set<int64_t> wanted;                   // Serials.
  std::set<std::pair<double, int64_t>> best;  // Costs and serials.
  for (const auto& [entry, iteration, score, lower_is_better] : kept_) {
    const bool is_last = std::ssize(last_iterations) < rule_.last && last_iterations.insert(iteration).second;
    const bool is_ranked = score && rule_.best > 0 && lower_is_better == rule_.lower_is_better;
    if (is_last || (score && !is_ranked)) wanted.insert(entry.serial);
    if (is_ranked) best.emplace(cost_of(*score, lower_is_better), entry.serial);
    if (std::ssize(best) > rule_.best) best.erase(std::prev(best.end()));
  }
  for (const auto& [cost, serial] : best) wanted.insert(serial);
  std::erase_if(kept_, [&](const Kept& kept) {
    if (!wanted.contains(kept.entry.serial)) remove_checkpoint(kept.entry.path);
    return !wanted.contains(kept.entry.serial);
  });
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
  const auto ranked = std::views::values(by_merit);
  return {ranked.begin(), ranked.end()};
}

std::string draft_name() {
  std::random_device random;
  return concat(kPartialPrefix, "checkpoint-", std::hex, random(), random());
}

int64_t iteration_in_name(const fs::path& checkpoint) {
  return parse_integer(split(checkpoint.filename().string(), '-').back()).value_or(0);
}

}  // namespace lockstep::detail
