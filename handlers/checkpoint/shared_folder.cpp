#include <lockstep/handlers/checkpoint/shared_folder.h>

#include <unistd.h>

#include <fstream>

#include <lockstep/core/log.h>
#include <lockstep/handlers/checkpoint/rank_zero.h>
#include <lockstep/handlers/checkpoint/recovery.h>

namespace lockstep::detail {
namespace {

namespace fs = std::filesystem;

/// So many ranks check its files. Throws if it has a newer format.
bool is_whole(const World& world, const fs::path& checkpoint, int readers) {
  std::exception_ptr newer;
  std::string damage;
  try {
    if (world.rank() < readers) verify_checkpoint(checkpoint, world.rank(), readers);
  } catch (const NewerFormatError&) {
    newer = std::current_exception();
  } catch (const Error& error) {
    damage = error.what();
  }
  std::vector<std::string> damages = world.labelled("the checkpoint's check").all_gather(damage);
  std::erase(damages, "");
  on_rank_zero_for_all(world, [&] {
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

}  // namespace

SharedFolder SharedFolder::probe(const World& world, const fs::path& path) {
  if (world.size() == 1) return {path, true};
  const World ranks = world.labelled("the checkpoint folder's probe");
  const std::string name = draft_name();
  std::error_code ignored;
  if (ranks.rank() == 0) fs::create_directory(path / name, ignored);
  const fs::path probe = path / ranks.broadcast(name);
  const int outsider =
      ranks.all_reduce(access(probe.c_str(), W_OK | X_OK) == 0 ? ranks.size() : ranks.rank(), ReduceOp::Min);
  if (ranks.rank() == 0) fs::remove(probe, ignored);
  return {path, outsider == ranks.size(), outsider};
}

std::optional<std::string> newest_whole(const World& world, const SharedFolder& folder, CheckpointFolder* locked) {
  const std::string listing = on_rank_zero_for_all(world, [&] {
    std::vector<std::string> found;
    for (const CheckpointEntry& entry : list_checkpoints(folder.path)) found.push_back(entry.path.filename());
    return join(found, " ");
  });
  if (listing.empty()) return std::nullopt;
  const std::vector<std::string> names = split(listing, ' ');
  for (size_t place = 0; place < names.size(); ++place) {
    if (is_whole(world, folder.path / names[place], folder.is_shared ? world.size() : 1)) return names[place];
    const int64_t next = place + 1 < names.size() ? iteration_in_name(names[place + 1]) : -1;
    if (fetch_replacements(world, folder.path, locked, next, iteration_in_name(names[place])))
      return on_rank_zero_for_all(world, [&] { return list_checkpoints(folder.path).at(0).path.filename().string(); });
  }
  return on_rank_zero_for_all(world, [&]() -> std::string {
    fail("every checkpoint in ", quote(folder.path.string()),
         " is damaged. Restore one, or move them away to start from the beginning");
  });
}

}  // namespace lockstep::detail
