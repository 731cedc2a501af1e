#pragma once

#include <lockstep/engine/engine_base.h>
#include <lockstep/handlers/checkpoint/run_state/placement.h>
#include <lockstep/handlers/checkpoint/store/reader.h>

namespace lockstep::detail {

/// An object that is tracked as shared may differ between the ranks all the same. Its part of a checkpoint then has
/// rank 0's state, and the part `kDifferencesPart` has each rank's entries that differ from those. This is what one
/// rank gets.
struct SavedDifferences {
  /// A collective.
  explicit SavedDifferences(const CheckpointReader& checkpoint);

  StateDict objects;  ///< Rank 0's file, which only names those that differed.
  StateDict own;
  std::vector<StateDict> inherited;
};

/// A tracked object as a part of checkpoints. Its functions may call collectives, as the object's may.
struct TrackedPart : TrackingDetails {
  std::string name;
  std::function<void(const StateDict&)> load;
  std::function<StateDict()> save = {};

  [[nodiscard]] PlacedState state() const { return {placement, save().contents()}; }

  /// If the ranks' states differ, adds this one's entries to its file of `differences`, and tells of the first.
  std::optional<std::string> note_difference(const World& world, const Safetensors& state,
                                             StateDict& differences) const;

  /// What keeps the saved part from being loaded as it is tracked.
  [[nodiscard]] std::optional<std::string> mismatch(const CheckpointReader& checkpoint,
                                                    const SavedDifferences& differences) const;

  /// A model whose frozen weights are from a file, and not the checkpoint's, keeps them. It then tells of the first.
  [[nodiscard]] std::optional<std::string> restore(const CheckpointReader& checkpoint,
                                                   const SavedDifferences& differences) const;
};

std::map<std::string, TrackedPart> tracked_parts(const EngineBase& engine);

}  // namespace lockstep::detail
