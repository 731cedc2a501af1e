#include <lockstep/handlers/checkpoint/store/second_copy.h>

#include <cmath>
#include <ranges>

#include <lockstep/core/log.h>
#include <lockstep/handlers/checkpoint/ranks.h>

namespace lockstep::detail {

SecondCopy::SecondCopy(const JobFolder& folder, const Lineage& lineage, KeepRule rule)
    : folder_(folder),
      lineage_(Lineage::parse(world_.broadcast(lineage.text())).value_or(lineage)),
      rule_(rule),
      path_(copies_in(folder.path) / lineage_.run) {}

void SecondCopy::start(const Snapshot& snapshot) {
  wait();
  Manifest manifest = snapshot.manifest;
  const auto warn = [iteration = manifest.iteration] {
    log::warning("the checkpoint of iteration ", iteration, " has no second copy: ", message_of());
  };
  try {
    if (world_.rank() == keeper_ && !locked_) {
      auto folder = std::make_unique<CheckpointFolder>(path_, rule_);
      folder->lock().set_owner(launch_of(world_).job_id);
      folder->follow(lineage_);
      locked_ = std::move(folder);
    }
  } catch (const std::exception&) {
    warn();
  }
  if (!world_.broadcast(locked_ != nullptr, keeper_)) return;

  const double score = world_.broadcast(manifest.score.value_or(NAN));
  manifest.score = std::isnan(score) ? std::nullopt : std::optional(score);
  const auto draft = std::make_shared<Draft>(path_ / draft_name());
  const Snapshot::Part of_rank_zero{PartKind::Replicated, {}};
  for (const std::string& name : split(world_.broadcast(join(std::views::keys(snapshot.parts), " ")), ' ')) {
    const auto own = snapshot.parts.find(name);
    draft->gather(world_, name, own != snapshot.parts.end() ? own->second : of_rank_zero, keeper_);
  }
  leave_note();
  if (!locked_) return;
  written_ = std::async(std::launch::async, [this, manifest, draft, warn] {
    try {
      locked_->add_and_prune(draft->folder(), manifest, {draft->close()});
    } catch (...) {
      warn();
      std::error_code ignored;
      std::filesystem::remove_all(draft->folder(), ignored);
    }
  });
}

void SecondCopy::leave_note() {
  if (world_.rank() <= keeper_ || std::exchange(has_left_note_, true)) return;
  try {
    write_file(copies_in(folder_.path) / kCopyNote, concat(lineage_.run, ' ', launch_of(world_).job_id, '\n'));
  } catch (const Error& error) {
    log::debug("This node has no note of the copies: ", error.what());  // It need not have a disk.
  }
}

bool SecondCopy::has(int64_t iteration) {
  leave_note();
  const auto newest = world_.rank() == keeper_ ? list_checkpoints(path_) : std::vector<CheckpointEntry>();
  const bool is_there = !newest.empty() && iteration_in_name(newest[0].path) == iteration;
  return world_.broadcast(is_there, keeper_);
}

void SecondCopy::wait() {
  if (written_.valid()) written_.get();
}

}  // namespace lockstep::detail
