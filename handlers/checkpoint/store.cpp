#include <lockstep/handlers/checkpoint/store.h>

#include <unistd.h>

#include <fstream>

#include <lockstep/core/log.h>
#include <lockstep/handlers/checkpoint/ranks.h>

namespace lockstep::detail {
namespace {

namespace fs = std::filesystem;

/// Returns whether the run is to go on from the folder's checkpoints.
bool take_over(CheckpointFolder& folder, const LaunchInfo& launch, bool wants_to_resume) {
  const bool is_owner = !launch.job_id.empty() && FolderLock::owner_of(folder.path()) == launch.job_id;
  const bool resumes = wants_to_resume || (launch.attempt > 0 && is_owner);
  if (resumes || list_checkpoints(folder.path()).empty()) return resumes;
  // torchrun gives many jobs one id, and a restart of this one must be refused too.
  if (is_owner) folder.lock().set_owner("");
  fail(quote(folder.path().string()),
       " holds checkpoints of an earlier run. Pass --resume to go on from the newest, or choose another folder, or "
       "remove that one to start afresh");
}

std::optional<int> first_rank_outside(const JobFolder& folder) {
  const World ranks = folder.world.labelled("the checkpoint folder's probe");
  const std::string name = draft_name();
  std::error_code ignored;
  if (folder.locked) fs::create_directory(folder.path / name, ignored);
  const fs::path probe = folder.path / ranks.broadcast(name);
  const std::optional<int> outsider =
      first_rank_where(ranks, !folder.locked && access(probe.c_str(), W_OK | X_OK) != 0);
  if (folder.locked) fs::remove(probe, ignored);
  return outsider;
}

/// The ranks that reach it divide its files among them. Throws if it has a newer format.
bool is_whole(const JobFolder& folder, const fs::path& checkpoint) {
  const World ranks = folder.world.labelled("the checkpoint's check");
  const int readers = folder.is_shared() ? ranks.size() : 1;
  std::exception_ptr newer;
  std::string damage;
  try {
    if (ranks.rank() < readers) verify_checkpoint(checkpoint, ranks.rank(), readers);
  } catch (const NewerFormatError&) {
    newer = std::current_exception();
  } catch (const Error& error) {
    damage = error.what();
  }
  std::vector<std::string> damages = ranks.all_gather(damage);
  std::erase(damages, "");
  on_rank_zero_for_all(ranks, [&] {
    if (newer) std::rethrow_exception(newer);
    std::error_code ignored;
    if (damages.empty()) fs::remove(checkpoint / kDamageNote, ignored);  // It has been repaired.
    if (damages.empty()) return "";
    log::warning("passing over the damaged checkpoint ", quote(checkpoint.string()), ", which is kept: ", damages[0]);
    std::ofstream(checkpoint / kDamageNote) << damages[0] << '\n';
    return "";
  });
  return damages.empty();
}

/// Its name, or nothing if the folder has no checkpoints.
std::optional<std::string> newest_whole(const JobFolder& folder) {
  const auto list = [&] {
    return on_rank_zero_for_all(folder.world, [&] {
      std::vector<std::string> found;
      for (const CheckpointEntry& entry : list_checkpoints(folder.path)) found.push_back(entry.path.filename());
      return join(found, " ");
    });
  };
  const std::string listing = list();
  if (listing.empty()) return std::nullopt;
  const std::vector<std::string> names = split(listing, ' ');
  for (size_t place = 0; place < names.size(); ++place) {
    if (is_whole(folder, folder.path / names[place])) return names[place];
    const int64_t next = place + 1 < names.size() ? iteration_in_name(names[place + 1]) : -1;
    if (fetch_replacements(folder, next, iteration_in_name(names[place]))) return split(list(), ' ').at(0);
  }
  return on_rank_zero_for_all(folder.world, [&]() -> std::string {
    fail("every checkpoint in ", quote(folder.path.string()),
         " is damaged. Restore one, or move them away to start from the beginning");
  });
}

}  // namespace

CheckpointStore::CheckpointStore(const World& world, const CheckpointOptions& options, bool in_background)
    : folder_{world, options.folder}, writer_(folder_, in_background) {
  const LaunchInfo& launch = launch_of(world);
  const KeepRule rule{options.keep_last, options.keep_best ? options.keep_best->count : 0,
                      options.keep_best && options.keep_best->lower_is_better};
  // NFS keeps a dead node's lock for a lease of 90 s, which a job that is to go on from that node's work waits out.
  const Seconds patience =
      options.resume || launch.attempt > 0 ? std::min(Seconds(150), 0.75 * world.timeout()) : Seconds(0);
  const std::string verdict = on_rank_zero_for_all(world, [&] {
    folder_.locked = std::make_shared<CheckpointFolder>(folder_.path, rule, patience);
    return take_over(*folder_.locked, launch, options.resume) ? "resume" : "";
  });
  resumes_ = fetch_copies(folder_, {options.resume, launch.attempt > 0 ? launch.job_id : ""}) || verdict == "resume";
  folder_.first_outsider = first_rank_outside(folder_);

  const bool wants_copies = options.second_copy.value_or(launch.is_elastic);
  const std::optional<Lineage> lineage =
      folder_.locked ? Lineage::note_start(folder_.path, wants_copies, options.resume) : std::nullopt;
  if (lineage) folder_.locked->follow(*lineage);
  if (wants_copies && !folder_.is_shared()) second_copy_.emplace(folder_, lineage.value_or(Lineage()), rule);
}

std::optional<CheckpointReader> CheckpointStore::open_to_resume() {
  if (!resumes_) return std::nullopt;
  if (const std::optional<std::string> newest = newest_whole(folder_)) {
    opened_ = (folder_.path / *newest).string();
    return CheckpointReader(folder_.world, opened_, folder_.is_shared());
  }
  log::info("There is no checkpoint in ", quote(folder_.path.string()),
            " to resume from, so starting from the beginning");
  return std::nullopt;
}

void CheckpointStore::claim() {
  if (folder_.locked) folder_.locked->lock().set_owner(launch_of(folder_.world).job_id);
}

void CheckpointStore::save(Snapshot snapshot) {
  if (const Manifest& manifest = snapshot.manifest; !manifest.fingerprint.empty()) {
    log::info("At the checkpoint of iteration ", manifest.iteration, ", the weights' fingerprint is ",
              manifest.fingerprint);
  }
  if (second_copy_) second_copy_->start(snapshot);
  writer_.start(std::move(snapshot));
}

void CheckpointStore::settle() {
  writer_.wait();
  if (second_copy_) second_copy_->wait();
  folder_.world.labelled("the checkpoint's last writes").barrier();
}

std::string CheckpointStore::finish() {
  settle();
  const std::string saved = writer_.finish();
  return saved.empty() ? opened_ : saved;
}

}  // namespace lockstep::detail
