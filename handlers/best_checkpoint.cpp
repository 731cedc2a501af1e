#include <lockstep/handlers/best_checkpoint.h>

#include <lockstep/core/log.h>
#include <lockstep/distributed/parallel/buffers.h>
#include <lockstep/formats/weights.h>
#include <lockstep/handlers/checkpoint/ranks.h>
#include <lockstep/handlers/checkpoint/run_state/frozen_weights.h>
#include <lockstep/handlers/checkpoint/store/folder.h>
#include <lockstep/handlers/checkpoint/store/reader.h>
#include <lockstep/handlers/control/weight_average.h>

namespace lockstep {
namespace {

/// The name of the part whose weights got the checkpoint's score.
std::string scored_part(const std::filesystem::path& checkpoint) {
  const detail::Manifest manifest = detail::read_manifest(checkpoint);
  std::vector<std::string> averages;
  bool is_sure = true;
  for (const auto& [name, part] : manifest.parts) {
    const Safetensors state = detail::open_safetensors(detail::part_path(checkpoint, name, part.kind));
    const auto mark = state.metadata.find(detail::kScoredMark);
    if (mark == state.metadata.end()) continue;
    averages.push_back(name);
    is_sure = is_sure && mark->second == detail::kSurelyScored;
  }
  if (averages.empty()) return detail::kModelPart;
  if (averages.size() == 1 && is_sure) return averages.front();
  detail::fail("the run of ", quote(checkpoint.string()),
               " evaluated both averaged weights and others, and its score is a function that may read either. Give "
               "load_best_weights a third argument, which is one of: model, ",
               detail::join(averages));
}

/// An average has a tied weight under one name, and may lack the buffers.
void load_average(const DataParallelBase& model, const TensorMap& averages, const std::string& part) {
  TensorMap weights;
  for (const auto& [name, weight] : detail::all_weights_of(model)) {
    if (averages.contains(name)) weights[name] = detail::distinct_elements(weight, weight);
  }
  detail::load_by_name(weights, averages, part, {.convert_types = true});
}

}  // namespace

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
                                   const std::filesystem::path& folder, const std::string& part) {
  const World world = model.world().labelled("load_best_weights");
  const std::string path = detail::on_rank_zero_for_all(world, [&] {
    const std::optional<ScoredCheckpoint> found = best_checkpoint(folder);
    if (!found)
      detail::fail("no checkpoint in ", quote(folder.string()), " has a score. Set the Checkpointer's keep_best");
    return found->path.string();
  });
  const std::string source =
      detail::on_rank_zero_for_all(world, [&] { return part.empty() ? scored_part(path) : part; });
  const detail::CheckpointReader checkpoint(world, path, /*is_shared=*/false);
  TensorMap averages;
  if (source != detail::kModelPart) {
    averages = checkpoint.open(source).get<StateDict>("average").contents().tensors;
    if (averages.empty()) detail::fail(quote(source), " of ", quote(path), " is not a WeightAverage");
  }
  model.await_parameters();
  const Safetensors abridged = checkpoint.open(detail::kModelPart).contents();
  const Safetensors saved = detail::completed(abridged, detail::completion_for(&model, abridged));
  detail::load_growing_buffers(model.detail_module(), detail::all_weights_of(model), saved.tensors);
  load_average(model, averages, source);
  return {path, checkpoint.manifest().score.value(), checkpoint.manifest().iteration, checkpoint.manifest().epoch};
}

}  // namespace lockstep
