#include <lockstep/handlers/checkpoint/folder.h>

#include <cstdio>
#include <random>

#include <c10/util/ScopeExit.h>

#include <lockstep/handlers/checkpoint/draft.h>

namespace lockstep::detail {
namespace {

namespace fs = std::filesystem;

fs::path prepared(fs::path folder) {
  prepare_folder(folder);
  return folder;
}

}  // namespace

CheckpointFolder::CheckpointFolder(fs::path path, KeepRule rule, Seconds patience)
    : path_(prepared(std::move(path))), lock_(path_, patience), retention_(rule) {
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
  publish_checkpoint(draft, entry.path, manifest, receipts);
  return entry;
}

fs::path CheckpointFolder::add_and_prune(const fs::path& draft, const Manifest& manifest,
                                         const std::vector<std::string>& receipts) {
  const CheckpointEntry entry = add(draft, manifest, receipts);
  if (lineage_) {
    lineage_->iteration = manifest.iteration;
    lineage_->write(path_);
  }
  retention_.prune(entry, manifest);
  return entry.path;
}

std::string draft_name() {
  std::random_device random;
  return concat(kPartialPrefix, "checkpoint-", std::hex, random(), random());
}

int64_t iteration_in_name(const fs::path& checkpoint) {
  return parse_integer(split(checkpoint.filename().string(), '-').back()).value_or(0);
}

}  // namespace lockstep::detail
