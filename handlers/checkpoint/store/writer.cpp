#include <lockstep/handlers/checkpoint/store/writer.h>

#include <algorithm>

#include <lockstep/core/abandoned_threads.h>
#include <lockstep/core/log.h>
#include <lockstep/handlers/checkpoint/ranks.h>
#include <lockstep/handlers/checkpoint/run_state/placement.h>

namespace lockstep::detail {
namespace {

/// Makes the checkpoint appear once the `writers` have left their receipts, and returns its path.
std::string publish(CheckpointFolder& folder, Draft& draft, const Manifest& manifest, int writers,
                    const std::shared_future<std::vector<std::string>>& handed_over) {
  try {
    const std::vector<std::string> receipts = collect_receipts(draft.folder(), draft.close(), writers, handed_over);
    std::string path = folder.add_and_prune(draft.folder(), manifest, receipts);
    log::debug("Saved ", quote(path));
    return path;
  } catch (...) {
    log::error("the checkpoint of iteration ", manifest.iteration,
               " was not saved, and earlier ones are intact: ", message_of());
    std::error_code ignored;
    std::filesystem::remove_all(draft.folder(), ignored);
    fail("the run's last checkpoint, of iteration ", manifest.iteration, ", could not be saved in ",
         quote(folder.path().string()));
  }
}

}  // namespace

CheckpointWriter::~CheckpointWriter() {
  if (!thread_.joinable()) return;
  // Other ranks learn of an exception here only once it has unwound past this object.
  constexpr Seconds kPatienceWhenFailing{3};
  const auto is_failing = [&] {
    return std::uncaught_exceptions() > 0 || Dispatch::job(folder_.world).health().failed();
  };
  const auto is_done_within = [&](Seconds time) { return result_.wait_for(time) == std::future_status::ready; };
  Seconds waited{0};
  while (folder_.world.size() > 1 && !is_done_within(kPatienceWhenFailing)) {
    waited += kPatienceWhenFailing;
    if (!is_failing() && !(awaits_receipts_ && waited > folder_.world.timeout())) continue;
    receipts_.set_value({});
    if (is_done_within(Seconds(0.2))) break;
    has_abandoned_threads = true;
    thread_.detach();
    return;
  }
  thread_.join();
}

void CheckpointWriter::wait() {
  if (awaits_receipts_) {
    Receipts all = folder_.world.labelled("the checkpoint's receipts").all_gather(folder_.locked ? "" : result_.get());
    awaits_receipts_ = false;
    receipts_.set_value(std::move(all));
  }
  if (thread_.joinable()) thread_.join();
}

void CheckpointWriter::start(Snapshot snapshot) {
  constexpr int kToleratedFailures = 2;
  try {
    finish();
    failures_in_a_row_ = 0;
  } catch (const SharedError&) {
    ++failures_in_a_row_;
  }
  begin(std::move(snapshot));
  if (failures_in_a_row_ < kToleratedFailures) return;
  wait();
  on_rank_zero_for_all(folder_.world, [&] {
    try {
      return result_.get();
    } catch (const Error& error) {
      fail(error.what(), ", nor could the ", failures_in_a_row_,
           " before it, so training on would be in vain. Mend what the errors above name, and pass --resume");
    }
  });
}

void CheckpointWriter::begin(Snapshot snapshot) {
  const Manifest manifest = snapshot.manifest;
  auto draft = std::make_shared<Draft>(folder_.path / folder_.world.broadcast(draft_name()));

  const auto is_of_each_rank = [](const auto& entry) { return entry.second.kind != PartKind::Replicated; };
  if (!folder_.is_shared()) {
    for (const auto& [name, part] : snapshot.parts) {
      if (part.kind != PartKind::Replicated) draft->gather(folder_.world, name, part, /*root=*/0);
    }
    std::erase_if(snapshot.parts, is_of_each_rank);
  }
  const bool is_divided = std::ranges::any_of(snapshot.parts, is_of_each_rank);
  if (in_background_) {
    for (auto& [name, part] : snapshot.parts) part.file = detached(std::move(part.file));
  } else {
    draft->write(std::exchange(snapshot, {}), folder_.world.rank());
  }
  if (!folder_.locked && !is_divided) return;

  awaits_receipts_ = is_divided;
  receipts_ = {};
  std::packaged_task<std::string()> write([draft, manifest, rest = std::move(snapshot), rank = folder_.world.rank(),
                                           writers = is_divided ? folder_.world.size() : 1, locked = folder_.locked,
                                           handed_over = receipts_.get_future().share()]() mutable {
    // The task lives as long as its result, and must hold neither the snapshot nor the folder's lock for so long.
    const std::shared_ptr<CheckpointFolder> folder = std::move(locked);
    draft->write(std::exchange(rest, {}), rank);
    if (folder) return publish(*folder, *draft, manifest, writers, handed_over);
    std::string receipt = draft->close();
    leave_receipt(draft->folder(), rank, receipt);
    return receipt;
  });
  result_ = write.get_future();
  thread_ = std::thread(std::move(write));
}

std::string CheckpointWriter::finish() {
  wait();
  return on_rank_zero_for_all(folder_.world, [&] { return result_.valid() ? result_.get() : ""; });
}

}  // namespace lockstep::detail
