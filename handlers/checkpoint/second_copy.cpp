#include <lockstep/handlers/checkpoint/second_copy.h>

#include <cmath>
#include <ranges>

#include <lockstep/core/log.h>
#include <lockstep/distributed/collectives/dispatch.h>
#include <lockstep/handlers/checkpoint/streaming.h>

namespace lockstep::detail {
namespace {

namespace fs = std::filesystem;

constexpr const char* kCopyNoteName = ".note";

}  // namespace

fs::path copies_in(const fs::path& folder) {
  return folder / "copies";
}

std::optional<CopyNote> CopyNote::read(const fs::path& folder) {
  const std::string line = first_line_of(copies_in(folder) / kCopyNoteName);
  const size_t space = line.find(' ');
  if (space == std::string::npos) return std::nullopt;
  return CopyNote{line.substr(0, space), line.substr(space + 1)};
}

void CopyNote::write(const fs::path& folder) const {
  write_file(copies_in(folder) / kCopyNoteName, concat(run, ' ', job_id, '\n'));
}

SecondCopy::SecondCopy(const World& world, const SharedFolder& folder, const Lineage& lineage, KeepRule rule)
    : world_(world.labelled("the checkpoint's second copy")),
      keeper_(folder.first_outsider),
      lineage_(Lineage::parse(world_.broadcast(lineage.text())).value_or(lineage)),
      rule_(rule),
      folder_(folder.path),
      path_(copies_in(folder.path) / lineage_.run) {}

void SecondCopy::start(Manifest manifest, const Snapshot& snapshot) {
  wait();
  const auto warn = [iteration = manifest.iteration] {
    log::warning("the checkpoint of iteration ", iteration, " has no second copy: ", message_of());
  };
  try {
    if (world_.rank() == keeper_ && !locked_) {
      auto folder = std::make_unique<CheckpointFolder>(path_, rule_);
      folder->lock().set_owner(job_id());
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
    stream_part(world_, name, own != snapshot.parts.end() ? own->second : of_rank_zero, keeper_, *draft);
  }
  leave_note();
  if (!locked_) return;
  written_ = std::async(std::launch::async, [this, manifest, draft, warn] {
    try {
      locked_->add_and_prune(draft->folder(), manifest, {draft->close()});
    } catch (...) {
      warn();
      std::error_code ignored;
      fs::remove_all(draft->folder(), ignored);
    }
  });
}

const std::string& SecondCopy::job_id() const {
  return Dispatch::job(world_).launch().job_id;
}

void SecondCopy::leave_note() {
  if (world_.rank() <= keeper_ || std::exchange(has_left_note_, true)) return;
  try {
    CopyNote{lineage_.run, job_id()}.write(folder_);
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
