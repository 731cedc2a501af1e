#pragma once

#include <map>

#include <lockstep/formats/omitted_weights.h>
#include <lockstep/handlers/checkpoint/run_state/tracked_part.h>

namespace lockstep::detail {

/// Decides which of the tracked models' weights a checkpoint need not hold: those that are frozen, have the bytes of
/// the origin that they had when this was made, and whose file is still in its place. The same program will have
/// those again when it resumes, which it may not with weights that it loads later.
class FrozenWeights {
 public:
  explicit FrozenWeights(const EngineBase& engine);

  /// A part's state, which for a model lacks those weights and has each tied one once. A collective.
  [[nodiscard]] PlacedState abridged_state(const TrackedPart& part, const World& world);

 private:
  struct Loaded {
    std::shared_ptr<const Origin> origin;
    std::vector<int64_t> checksums = {};  ///< From when it equalled that, so that the file is read only once.
  };

  [[nodiscard]] bool is_intact(const at::Tensor& weight);

  std::map<const void*, Loaded> loaded_;  ///< By the tensors' ids.
};

/// For loading the `saved` part into that model, which may be null. With sharded parameters it is a collective.
Completion completion_for(const DataParallelBase* model, const Safetensors& saved);

}  // namespace lockstep::detail
