#include <lockstep/handlers/best_checkpoint.h>

#include <lockstep/core/log.h>
#include <lockstep/core/weights.h>
#include <lockstep/distributed/parallel/buffers.h>
#include <lockstep/handlers/checkpoint/folder.h>
#include <lockstep/handlers/checkpoint/rank_zero.h>
#include <lockstep/handlers/checkpoint/reader.h>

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

ScoredCheckpoint load_best_weights(DataParallelBase model,  // NOLINT(performance-unnecessary-value-param): as released
                                   const std::filesystem::path& folder) {
  const World world = model.world().labelled("load_best_weights");
  ScoredCheckpoint best;
  const std::string path = detail::on_rank_zero_for_all(world, [&] {
    const std::optional<ScoredCheckpoint> found = best_checkpoint(folder);
    if (!found)
      detail::fail("no checkpoint in ", quote(folder.string()), " has a score. Set the Checkpointer's keep_best");
    best = *found;
    return best.path.string();
  });
  model.await_parameters();
  const StateDict saved = detail::CheckpointReader(world, path, /*is_shared=*/false).open(detail::kModelPart);
  detail::load_growing_buffers(model.detail_module(), detail::all_weights_of(model), saved.contents().tensors);
  return {path, world.broadcast(best.score), world.broadcast(best.iteration), world.broadcast(best.epoch)};
}

}  // namespace lockstep
