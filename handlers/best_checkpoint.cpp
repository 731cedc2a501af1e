#include <lockstep/handlers/best_checkpoint.h>

#include <lockstep/core/log.h>
#include <lockstep/core/weights.h>
#include <lockstep/distributed/parallel/buffers.h>
#include <lockstep/handlers/checkpoint/folder.h>
#include <lockstep/handlers/checkpoint/run_state.h>

namespace lockstep {

std::optional<ScoredCheckpoint> best_checkpoint(const std::filesystem::path& folder) {
  for (const std::filesystem::path& path : detail::rank_by_score(folder)) {
    try {
      const detail::Manifest manifest = detail::verify_checkpoint(path);
      return ScoredCheckpoint{path, manifest.score.value(), manifest.iteration, manifest.epoch};
    } catch (const Error& error) {
      log::warning("passing over the damaged checkpoint ", quote(path.string()), ": ", error.what());
    }
  }
  return std::nullopt;
}

ScoredCheckpoint load_best_weights(DataParallelBase model, const std::filesystem::path& folder) {
  const World world = model.world().labelled("load_best_weights");
  ScoredCheckpoint best;
  const std::string path = detail::on_rank_zero_for_all(world, [&] {
    const std::optional<ScoredCheckpoint> found = best_checkpoint(folder);
    if (!found)
      detail::fail("no checkpoint in ", quote(folder.string()), " has a score. Set the Checkpointer's keep_best");
    best = *found;
    detail::load_growing_buffers(model.detail_module(), detail::all_weights_of(model),
                                 load_safetensors(detail::part_path(best.path, "model")).tensors);
    return best.path.string();
  });
  model.broadcast_weights();
  return {path, world.broadcast(best.score), world.broadcast(best.iteration), world.broadcast(best.epoch)};
}

}  // namespace lockstep
