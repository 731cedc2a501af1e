// Bringing second copies back to rank 0.

#include <algorithm>
#include <ranges>
#include <thread>

#include <lockstep/core/log.h>
#include <lockstep/handlers/checkpoint/policy/stop_signals.h>
#include <lockstep/handlers/checkpoint/ranks.h>
#include <lockstep/handlers/checkpoint/store/second_copy.h>

namespace lockstep::detail {
namespace {

namespace fs = std::filesystem;

struct CopyOffer {
  Lineage lineage;
  int holder;
};

struct Recovery {
  explicit Recovery(const JobFolder& job)
      : ranks(job.world.labelled("the checkpoints' copies")), folder(job.path), locked(job.locked) {
    const std::string reply = on_rank_zero_for_all(ranks, [&] {
      const Lineage lineage = Lineage::read(folder).value_or(Lineage{"uncopied"});
      return concat(list_checkpoints(folder).empty() ? '0' : '1', lineage.text());
    });
    has_checkpoints = reply.starts_with('1');
    own = Lineage::parse(reply.substr(1)).value();
  }

  /// For each run that `claim` covers, the copies that any rank has. The latest come first.
  [[nodiscard]] std::vector<CopyOffer> offered_copies(const CopyClaim& claim) const {
    std::vector<std::string> held;
    std::error_code ignored;
    for (const fs::directory_entry& entry : fs::directory_iterator(copies_in(folder), ignored)) {
      const std::optional<Lineage> found = Lineage::read(entry.path());
      if (!found || found->run != entry.path().filename() || list_checkpoints(entry.path()).empty()) continue;
      if (claim.covers(FolderLock::owner_of(entry.path()))) held.push_back(found->text());
    }
    std::vector<CopyOffer> offers;
    const std::vector<std::string> all = ranks.all_gather(join(held, "\n"));
    for (int rank = 0; rank < ranks.size(); ++rank) {
      for (const std::string& text : split(all[rank], '\n')) {
        if (const std::optional<Lineage> lineage = Lineage::parse(text)) offers.push_back({*lineage, rank});
      }
    }
    std::ranges::stable_sort(offers, std::greater(), &CopyOffer::lineage);
    return offers;
  }

  /// `source` counts on `holder`, and `destination` on rank 0.
  void send_file(int holder, const fs::path& source, const fs::path& destination) const {
    broadcast_file(ranks, holder, source, ranks.rank() == 0 ? std::optional(destination) : std::nullopt);
  }

  /// A damaged one is passed over, with a warning. Returns whether it was whole.
  [[nodiscard]] bool send_checkpoint(int holder, const fs::path& checkpoint) const {
    std::string text;
    try {
      if (ranks.rank() == holder) text = encode_manifest(verify_checkpoint(checkpoint));
    } catch (const NewerFormatError&) {
      throw;
    } catch (const Error& error) {
      log::warning("passing over the damaged copy ", quote(checkpoint.string()), ": ", error.what());
    }
    text = ranks.broadcast(text, holder);
    if (text.empty()) return false;
    const Manifest manifest = decode_manifest(text);
    const fs::path draft = locked ? locked->path() / draft_name() : fs::path();
    for (const auto& [name, part] : manifest.parts) {
      for (size_t rank = 0; rank < part.files.size(); ++rank)
        send_file(holder, part_path(checkpoint, name, part.kind, rank), part_path(draft, name, part.kind, rank));
    }
    if (locked) locked->add(draft, manifest, {});
    return true;
  }

  /// Returns whether any of those iterations had a whole copy.
  [[nodiscard]] bool send_checkpoints(const CopyOffer& offer, int64_t after = -1, int64_t up_to = INT64_MAX) const {
    const fs::path source = copies_in(folder) / offer.lineage.run;
    std::vector<CheckpointEntry> held =
        ranks.rank() == offer.holder ? list_checkpoints(source) : std::vector<CheckpointEntry>();
    std::erase_if(held, [&](const CheckpointEntry& entry) {
      return iteration_in_name(entry.path) <= after || iteration_in_name(entry.path) > up_to;
    });
    held.resize(ranks.broadcast(held.size(), offer.holder));
    if (held.empty()) return false;
    log::info("Fetching the later checkpoints that the node of rank ", offer.holder, " has in ",
              quote(source.string()));
    bool has_sent = false;
    for (const CheckpointEntry& entry : std::views::reverse(held))
      has_sent = send_checkpoint(offer.holder, entry.path) || has_sent;
    return has_sent;
  }

  /// For a rank 0 without checkpoints, which gets those of the latest run.
  void fetch_lost_run(const std::vector<CopyOffer>& offers) const {
    const CopyOffer& latest = offers.front();
    if (locked) Lineage{latest.lineage.run}.write(folder);  // So that a fetch that is cut short is made again.
    for (const CopyOffer& offer : offers) {
      if (offer.lineage.run != latest.lineage.run || !send_checkpoints(offer)) continue;
      if (locked) offer.lineage.write(folder);
      return;
    }
    fail("rank 0 has no checkpoint in ", quote(folder.string()), ", and every copy that the node of rank ",
         latest.holder, " has in ", quote(copies_in(folder).string()),
         " is damaged. Restore one, or move them away to start from the beginning");
  }

  /// For a rank 0 with checkpoints.
  [[nodiscard]] bool fetch_later_ones(const std::vector<CopyOffer>& offers) const {
    for (const CopyOffer& offer : offers) {
      if (offer.lineage.run != own.run || offer.lineage <= own) continue;
      if (!send_checkpoints(offer, offer.lineage.start == own.start ? own.iteration : -1)) continue;
      if (locked) offer.lineage.write(folder);
      return true;
    }
    const auto other =
        std::ranges::find_if(offers, [&](const CopyOffer& offer) { return offer.lineage.run != own.run; });
    if (other == offers.end()) return false;
    // Had that node come in time, the job would have resumed its copies.
    if (ranks.broadcast(own.is_still_tentative(ranks.timeout())) && other->lineage.iteration > own.iteration &&
        send_checkpoints(*other)) {
      if (locked) Lineage{own.run, own.start, other->lineage.iteration}.write(folder);
      return true;
    }
    if (ranks.rank() == other->holder) {
      log::warning(quote((copies_in(folder) / other->lineage.run).string()),
                   " has checkpoints of another run than the one that goes on. To resume those, move rank 0's away. "
                   "Otherwise remove them");
    }
    return false;
  }

  /// For a rank 0 without checkpoints, when no node offers any.
  void refuse_to_begin_anew(const CopyClaim& claim) const {
    const std::string note = first_line_of(copies_in(folder) / kCopyNote);
    const size_t space = note.find(' ');
    // A rank 0 that remembers that run, or a later one, has not lost its disk.
    const bool knows_more = space != std::string::npos && claim.covers(note.substr(space + 1)) &&
                            !(own.start > 0 && own.run >= note.substr(0, space));
    const std::optional<int> witness = first_rank_where(ranks, knows_more);
    if (!witness) return;
    const std::string advice = concat(
        "rank 0 has no checkpoint in ", quote(folder.string()), ", but the node of rank ", *witness,
        " knows of copies on a node that is absent. Add that node to the job. To start from the beginning, remove ",
        quote(copies_in(folder).string()), " on the others");
    if (launch_of(ranks).is_elastic) {
      log::info("Waiting up to ", ranks.timeout().count(), " s, since ", advice);
      constexpr Seconds kPause{0.1};
      const StopSignals signals(/*is_elastic=*/true);
      for (Seconds waited{0}; waited < ranks.timeout(); waited += kPause) {
        if (ranks.all_reduce(StopSignals::received(), ReduceOp::Max))
          throw Stopped("Stopped by a signal while it waited for the checkpoints' copies");
        std::this_thread::sleep_for(kPause);
      }
    }
    fail(advice);
  }

  World ranks;
  fs::path folder;
  std::shared_ptr<CheckpointFolder> locked;  ///< On rank 0.
  bool has_checkpoints = false;              ///< Of rank 0's folder, as is the lineage.
  Lineage own;
};

}  // namespace

bool fetch_copies(const JobFolder& folder, const CopyClaim& claim) {
  if (!claim.takes_any && claim.job_id.empty()) return false;
  const Recovery recovery(folder);
  const std::vector<CopyOffer> offers = recovery.offered_copies(claim);
  if (recovery.has_checkpoints) return recovery.fetch_later_ones(offers);
  offers.empty() ? recovery.refuse_to_begin_anew(claim) : recovery.fetch_lost_run(offers);
  return !offers.empty();
}

bool fetch_replacements(const JobFolder& folder, int64_t after, int64_t up_to) {
  const Recovery recovery(folder);
  return std::ranges::any_of(recovery.offered_copies({.takes_any = true}), [&](const CopyOffer& offer) {
    return offer.lineage.run == recovery.own.run && recovery.send_checkpoints(offer, after, up_to);
  });
}

}  // namespace lockstep::detail
