#include <lockstep/handlers/checkpoint/second_copy.h>

#include <cmath>
#include <ranges>

#include <lockstep/core/log.h>
#include <lockstep/distributed/collectives/dispatch.h>
#include <lockstep/handlers/checkpoint/rank_zero.h>
#include <lockstep/handlers/checkpoint/streaming.h>

namespace lockstep::detail {
namespace {

namespace fs = std::filesystem;

fs::path copies_in(const fs::path& folder) {
  return folder / "copies";
}

/// The latest that this rank has: of the `wanted` run, or of any that the `claim` covers.
std::optional<Lineage> latest_copy(const fs::path& folder, const std::optional<Lineage>& wanted, const CopyClaim& claim,
                                   bool warns) {
  std::optional<Lineage> latest;
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(copies_in(folder), ignored)) {
    const std::optional<Lineage> found = Lineage::read(entry.path());
    if (!found || found->run != entry.path().filename() || list_checkpoints(entry.path()).empty()) continue;
    if (!claim.takes_any && CheckpointFolder::owner_of(entry.path()) != claim.job_id) continue;
    if (!wanted || (found->run == wanted->run && found > wanted)) latest = std::max(latest, found);
    if (warns && wanted && found->run != wanted->run) {
      log::warning(quote(entry.path().string()),
                   " has checkpoints of another run than the one that goes on. To resume ",
                   "those, move rank 0's away. Otherwise remove them");
    }
  }
  return latest;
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

/// A damaged one is passed over, with a warning.
void send_checkpoint(const World& world, int holder, const fs::path& checkpoint, const CheckpointFolder* locked) {
  std::string text;
  try {
    if (world.rank() == holder) text = encode_manifest(verify_checkpoint(checkpoint));
  } catch (const NewerFormatError&) {
    throw;
  } catch (const Error& error) {
    log::warning("passing over the damaged copy ", quote(checkpoint.string()), ": ", error.what());
  }
  text = world.broadcast(text, holder);
  if (text.empty()) return;
  const Manifest manifest = decode_manifest(text);
  const fs::path draft = locked != nullptr ? locked->path() / draft_name() : fs::path();
  for (const auto& [name, part] : manifest.parts) {
    for (size_t rank = 0; rank < part.files.size(); ++rank)
      send_file(world, holder, part_path(checkpoint, name, part.kind, rank), part_path(draft, name, part.kind, rank));
  }
  if (locked != nullptr) publish_checkpoint(draft, locked->next_path(manifest.iteration), manifest, {});
}

}  // namespace

SecondCopy::SecondCopy(const World& world, const SharedFolder& folder, const Lineage& lineage,
                       CheckpointWriter::Options options)
    : world_(world.labelled("the checkpoint's second copy")),
      keeper_(folder.first_outsider),
      lineage_(Lineage::parse(world_.broadcast(lineage.text())).value_or(lineage)),
      options_(options),
      path_(copies_in(folder.path) / lineage_.run) {}

void SecondCopy::start(Manifest manifest, const Snapshot& snapshot) {
  wait();
  const auto warn = [iteration = manifest.iteration] {
    log::warning("the checkpoint of iteration ", iteration, " has no second copy: ", message_of());
  };
  try {
    if (world_.rank() == keeper_ && !locked_) locked_ = std::make_unique<CheckpointFolder>(path_);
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
  if (!locked_) return;
  written_ = std::async(std::launch::async, [this, manifest, draft, warn] {
    try {
      publish_checkpoint(draft->folder(), locked_->next_path(manifest.iteration), manifest, {draft->close()});
      locked_->set_owner(Dispatch::job(world_).launch().job_id);
      lineage_.write(path_);
      locked_->prune(options_.keep_last, options_.keep_best);
    } catch (...) {
      warn();
      std::error_code ignored;
      fs::remove_all(draft->folder(), ignored);
    }
  });
}

bool SecondCopy::has(int64_t iteration) const {
  const auto newest = world_.rank() == keeper_ ? list_checkpoints(path_) : std::vector<CheckpointEntry>();
  const bool is_there = !newest.empty() && newest[0].path.filename() == checkpoint_name(newest[0].serial, iteration);
  return world_.broadcast(is_there, keeper_);
}

void SecondCopy::wait() {
  if (written_.valid()) written_.get();
}

bool fetch_copies(const World& world, const fs::path& folder, const CheckpointFolder* locked, const CopyClaim& claim) {
  if (!claim.takes_any && claim.job_id.empty()) return false;
  const World ranks = world.labelled("the checkpoints' copies");
  const std::string own = on_rank_zero_for_all(ranks, [&]() -> std::string {
    return list_checkpoints(folder).empty() ? "" : Lineage::read(folder).value_or(Lineage{"uncopied"}).text();
  });
  const std::optional<Lineage> offer =
      latest_copy(folder, Lineage::parse(own), claim, /*warns=*/ranks.local_rank() == 0);
  std::vector<std::optional<Lineage>> offers(ranks.size());
  std::ranges::transform(ranks.all_gather(offer ? offer->text() : ""), offers.begin(), Lineage::parse);
  const auto holder = static_cast<int>(std::ranges::max_element(offers) - offers.begin());
  const std::optional<Lineage> latest = offers[holder];
  if (!latest) return false;

  const fs::path source = copies_in(folder) / latest->run;
  log::info("Fetching the later checkpoints that the node of rank ", holder, " has in ", quote(source.string()));
  // So that a fetch that is cut short is made again.
  if (locked != nullptr && own.empty()) Lineage{latest->run}.write(folder);
  std::vector<CheckpointEntry> held =
      ranks.rank() == holder ? list_checkpoints(source) : std::vector<CheckpointEntry>();
  held.resize(ranks.broadcast(held.size(), holder));
  for (const CheckpointEntry& entry : std::views::reverse(held)) send_checkpoint(ranks, holder, entry.path, locked);
  if (locked != nullptr) latest->write(folder);
  return true;
}

}  // namespace lockstep::detail
