#include <lockstep/handlers/checkpoint/recovery.h>

#include <algorithm>
#include <ranges>
#include <thread>

#include <lockstep/core/log.h>
#include <lockstep/distributed/collectives/dispatch.h>
#include <lockstep/handlers/checkpoint/rank_zero.h>
#include <lockstep/handlers/checkpoint/second_copy.h>
#include <lockstep/handlers/checkpoint/stop_signals.h>

namespace lockstep::detail {
namespace {

namespace fs = std::filesystem;

struct CopyOffer {
  Lineage lineage;
  int holder;
};

/// For each run that `claim` covers, the copies that any rank has. The latest come first.
std::vector<CopyOffer> offered_copies(const World& ranks, const fs::path& folder, const CopyClaim& claim) {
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

/// Nothing if it has no checkpoints.
std::optional<Lineage> lineage_of_rank_zero(const World& ranks, const fs::path& folder) {
  return Lineage::parse(on_rank_zero_for_all(ranks, [&]() -> std::string {
    return list_checkpoints(folder).empty() ? "" : Lineage::read(folder).value_or(Lineage{"uncopied"}).text();
  }));
}

/// `source` counts on `holder`, and `destination` on rank 0.
void send_file(const World& world, int holder, const fs::path& source, const fs::path& destination) {
  constexpr uint64_t kBlockBytes = uint64_t{16} << 20U;
  std::optional<InputFile> input;
  std::optional<OutputFile> output;
  if (world.rank() == holder) input.emplace(source);
  if (world.rank() == 0) output.emplace(destination);
  const uint64_t size = world.broadcast(input ? input->size() : 0, holder);
  for (uint64_t offset = 0; offset < size; offset += kBlockBytes) {
    std::string block(input ? std::min(kBlockBytes, size - offset) : 0, '\0');
    if (input) input->read(offset, block.data(), block.size());
    block = world.broadcast(block, holder);
    if (output) output->append(block);
  }
  if (output) output->commit();
}

/// A damaged one is passed over, with a warning. Returns whether it was whole.
bool send_checkpoint(const World& world, int holder, const fs::path& checkpoint, CheckpointFolder* locked) {
  std::string text;
  try {
    if (world.rank() == holder) text = encode_manifest(verify_checkpoint(checkpoint));
  } catch (const NewerFormatError&) {
    throw;
  } catch (const Error& error) {
    log::warning("passing over the damaged copy ", quote(checkpoint.string()), ": ", error.what());
  }
  text = world.broadcast(text, holder);
  if (text.empty()) return false;
  const Manifest manifest = decode_manifest(text);
  const fs::path draft = locked != nullptr ? locked->path() / draft_name() : fs::path();
  for (const auto& [name, part] : manifest.parts) {
    for (size_t rank = 0; rank < part.files.size(); ++rank)
      send_file(world, holder, part_path(checkpoint, name, part.kind, rank), part_path(draft, name, part.kind, rank));
  }
  if (locked != nullptr) locked->add(draft, manifest, {});
  return true;
}

/// Returns whether any of those iterations had a whole copy.
bool send_checkpoints(const World& ranks, const fs::path& folder, CheckpointFolder* locked, const CopyOffer& offer,
                      int64_t after = -1, int64_t up_to = INT64_MAX) {
  const fs::path source = copies_in(folder) / offer.lineage.run;
  std::vector<CheckpointEntry> held =
      ranks.rank() == offer.holder ? list_checkpoints(source) : std::vector<CheckpointEntry>();
  std::erase_if(held, [&](const CheckpointEntry& entry) {
    return iteration_in_name(entry.path) <= after || iteration_in_name(entry.path) > up_to;
  });
  held.resize(ranks.broadcast(held.size(), offer.holder));
  if (held.empty()) return false;
  log::info("Fetching the later checkpoints that the node of rank ", offer.holder, " has in ", quote(source.string()));
  bool has_sent = false;
  for (const CheckpointEntry& entry : std::views::reverse(held))
    has_sent = send_checkpoint(ranks, offer.holder, entry.path, locked) || has_sent;
  return has_sent;
}

/// For a rank 0 without checkpoints, which gets those of the latest run.
void fetch_lost_run(const World& ranks, const fs::path& folder, CheckpointFolder* locked,
                    const std::vector<CopyOffer>& offers) {
  const CopyOffer& latest = offers.front();
  if (locked != nullptr) Lineage{latest.lineage.run}.write(folder);  // So that a fetch that is cut short is made again.
  for (const CopyOffer& offer : offers) {
    if (offer.lineage.run != latest.lineage.run || !send_checkpoints(ranks, folder, locked, offer)) continue;
    if (locked != nullptr) offer.lineage.write(folder);
    return;
  }
  fail("rank 0 has no checkpoint in ", quote(folder.string()), ", and every copy that the node of rank ", latest.holder,
       " has in ", quote(copies_in(folder).string()),
       " is damaged. Restore one, or move them away to start from the beginning");
}

/// For a rank 0 with checkpoints of the lineage `own`.
bool fetch_later_ones(const World& ranks, const fs::path& folder, CheckpointFolder* locked,
                      const std::vector<CopyOffer>& offers, const Lineage& own) {
  for (const CopyOffer& offer : offers) {
    if (offer.lineage.run != own.run || offer.lineage <= own) continue;
    if (!send_checkpoints(ranks, folder, locked, offer, offer.lineage.start == own.start ? own.iteration : -1))
      continue;
    if (locked != nullptr) offer.lineage.write(folder);
    return true;
  }
  const auto other = std::ranges::find_if(offers, [&](const CopyOffer& offer) { return offer.lineage.run != own.run; });
  if (other == offers.end()) return false;
  // Had that node come in time, the job would have resumed its copies.
  if (ranks.broadcast(own.is_still_tentative(ranks.timeout())) && other->lineage.iteration > own.iteration &&
      send_checkpoints(ranks, folder, locked, *other)) {
    if (locked != nullptr) Lineage{own.run, own.start, other->lineage.iteration}.write(folder);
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
void refuse_to_begin_anew(const World& ranks, const fs::path& folder, const CopyClaim& claim) {
  const std::optional<Lineage> own = Lineage::parse(on_rank_zero_for_all(ranks, [&]() -> std::string {
    const std::optional<Lineage> lineage = Lineage::read(folder);
    return lineage ? lineage->text() : "";
  }));
  const std::optional<CopyNote> note = CopyNote::read(folder);
  // A rank 0 that remembers that run, or a later one, has not lost its disk.
  const bool knows_more = note && claim.covers(note->job_id) && !(own && own->start > 0 && own->run >= note->run);
  const int witness = ranks.all_reduce(knows_more ? ranks.rank() : ranks.size(), ReduceOp::Min);
  if (witness == ranks.size()) return;
  const std::string advice = concat(
      "rank 0 has no checkpoint in ", quote(folder.string()), ", but the node of rank ", witness,
      " knows of copies on a node that is absent. Add that node to the job. To start from the beginning, remove ",
      quote(copies_in(folder).string()), " on the others");
  if (Dispatch::job(ranks).launch().is_elastic) {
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

}  // namespace

bool fetch_copies(const World& world, const fs::path& folder, CheckpointFolder* locked, const CopyClaim& claim) {
  if (!claim.takes_any && claim.job_id.empty()) return false;
  const World ranks = world.labelled("the checkpoints' copies");
  const std::optional<Lineage> own = lineage_of_rank_zero(ranks, folder);
  const std::vector<CopyOffer> offers = offered_copies(ranks, folder, claim);
  if (own) return fetch_later_ones(ranks, folder, locked, offers, *own);
  offers.empty() ? refuse_to_begin_anew(ranks, folder, claim) : fetch_lost_run(ranks, folder, locked, offers);
  return !offers.empty();
}

bool fetch_replacements(const World& world, const fs::path& folder, CheckpointFolder* locked, int64_t after,
                        int64_t up_to) {
  const World ranks = world.labelled("the checkpoints' copies");
  const std::optional<Lineage> own = lineage_of_rank_zero(ranks, folder);
  return std::ranges::any_of(offered_copies(ranks, folder, {.takes_any = true}), [&](const CopyOffer& offer) {
    return own && offer.lineage.run == own->run && send_checkpoints(ranks, folder, locked, offer, after, up_to);
  });
}

}  // namespace lockstep::detail
