#include <lockstep/handlers/checkpoint/writer.h>

#include <algorithm>

#include <lockstep/core/abandoned_threads.h>
#include <lockstep/core/log.h>
#include <lockstep/distributed/collectives/dispatch.h>
#include <lockstep/handlers/checkpoint/rank_zero.h>
#include <lockstep/handlers/checkpoint/streaming.h>

namespace lockstep::detail {
namespace {

std::vector<std::string> collect_receipts(const std::filesystem::path& draft, std::string own, int writers,
                                          const std::shared_future<std::vector<std::string>>& handed_over) {
  std::vector<std::string> receipts{std::move(own)};
  for (auto pause = std::chrono::milliseconds(1); std::cmp_less(receipts.size(), writers);) {
    const auto rank = static_cast<int>(receipts.size());
    if (std::optional<std::string> receipt = find_receipt(draft, rank)) {
      receipts.push_back(std::move(*receipt));
    } else if (handed_over.wait_for(pause) == std::future_status::ready) {
      if (handed_over.get().empty()) fail("rank ", rank, " did not finish its share");
      receipts.push_back(handed_over.get().at(rank));
    } else {
      pause = std::min(2 * pause, std::chrono::milliseconds(200));
    }
  }
  return receipts;
}

}  // namespace

CheckpointWriter::CheckpointWriter(World world, SharedFolder folder, std::shared_ptr<CheckpointFolder> locked,
                                   std::optional<bool> in_background)
    : world_(std::move(world)), folder_(std::move(folder)), locked_(std::move(locked)), in_background_(in_background) {}

CheckpointWriter::~CheckpointWriter() {
  if (!thread_.joinable()) return;
  // Other ranks learn of an exception here only once it has unwound past this object.
  constexpr Seconds kPatienceWhenFailing{3};
  const auto is_failing = [&] { return std::uncaught_exceptions() > 0 || Dispatch::job(world_).health().failed(); };
  const auto is_done_within = [&](Seconds time) { return result_.wait_for(time) == std::future_status::ready; };
  Seconds waited{0};
  while (world_.size() > 1 && !is_done_within(kPatienceWhenFailing)) {
    waited += kPatienceWhenFailing;
    if (!is_failing() && !(awaits_receipts_ && waited > world_.timeout())) continue;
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
    Receipts all = world_.labelled("the checkpoint's receipts").all_gather(locked_ ? "" : result_.get());
    awaits_receipts_ = false;
    receipts_.set_value(std::move(all));
  }
  if (thread_.joinable()) thread_.join();
}

bool CheckpointWriter::has_latest_failed() const {
  try {
    if (locked_ && result_.valid()) static_cast<void>(result_.get());
    return false;
  } catch (const Error&) {
    return true;
  }
}

void CheckpointWriter::start(const Manifest& manifest, Snapshot snapshot) {
  constexpr int kToleratedFailures = 2;
  wait();
  failures_in_a_row_ = world_.broadcast(has_latest_failed()) ? failures_in_a_row_ + 1 : 0;
  begin(manifest, std::move(snapshot));
  if (failures_in_a_row_ < kToleratedFailures) return;
  wait();
  on_rank_zero_for_all(world_, [&] {
    try {
      return result_.get();
    } catch (const Error& error) {
      fail(error.what(), ", nor could the ", failures_in_a_row_,
           " before it, so training on would be in vain. Mend what the errors above name, and pass --resume");
    }
  });
}

void CheckpointWriter::begin(const Manifest& manifest, Snapshot snapshot) {
  auto draft = std::make_shared<Draft>(folder_.path / world_.broadcast(draft_name()));

  const auto is_of_each_rank = [](const auto& entry) { return entry.second.kind != PartKind::Replicated; };
  if (!folder_.is_shared) {
    for (const auto& [name, part] : snapshot.parts) {
      if (part.kind != PartKind::Replicated) stream_part(world_, name, part, /*root=*/0, *draft);
    }
    std::erase_if(snapshot.parts, is_of_each_rank);
  }
  const bool is_divided = std::ranges::any_of(snapshot.parts, is_of_each_rank);
  if (may_copy(snapshot)) {
    for (auto& [name, part] : snapshot.parts) part.file = detached(std::move(part.file));
  } else {
    draft->write(std::exchange(snapshot, {}), world_.rank());
  }
  if (!locked_ && !is_divided) return;

  awaits_receipts_ = is_divided;
  receipts_ = {};
  std::packaged_task<std::string()> write(
      [draft, rest = std::move(snapshot), rank = world_.rank(), publish = publisher(manifest, *draft)]() mutable {
        // The task lives as long as its result, and must hold neither the snapshot nor the folder's lock for so long.
        draft->write(std::exchange(rest, {}), rank);
        return std::exchange(publish, nullptr)(draft->close());
      });
  result_ = write.get_future();
  thread_ = std::thread(std::move(write));
}

/// What becomes of this rank's receipt.
std::function<std::string(const std::string&)> CheckpointWriter::publisher(const Manifest& manifest,
                                                                           const Draft& draft) {
  if (!locked_) {
    return [folder = draft.folder(), rank = world_.rank()](const std::string& receipt) {
      leave_receipt(folder, rank, receipt);
      return receipt;
    };
  }
  return [manifest, folder = draft.folder(), locked = locked_, writers = awaits_receipts_ ? world_.size() : 1,
          handed_over = receipts_.get_future().share()](const std::string& receipt) {
    try {
      const std::vector<std::string> receipts = collect_receipts(folder, receipt, writers, handed_over);
      const std::filesystem::path path = locked->add_and_prune(folder, manifest, receipts);
      log::debug("Saved ", quote(path.string()));
      return path.string();
    } catch (...) {
      log::error("the checkpoint of iteration ", manifest.iteration,
                 " was not saved, and earlier ones are intact: ", message_of());
      std::error_code ignored;
      std::filesystem::remove_all(folder, ignored);
      fail("the run's last checkpoint, of iteration ", manifest.iteration, ", could not be saved in ",
           quote(locked->path().string()));
    }
  };
}

std::string CheckpointWriter::finish() {
  wait();
  return on_rank_zero_for_all(world_, [&] { return result_.valid() ? result_.get() : ""; });
}

}  // namespace lockstep::detail
