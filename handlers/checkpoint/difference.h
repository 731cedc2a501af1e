#pragma once

#include <optional>
#include <string>
#include <vector>

#include <lockstep/distributed/world.h>
#include <lockstep/formats/state_dict.h>
#include <lockstep/handlers/checkpoint/reader.h>

// An object that is tracked as shared may differ between the ranks all the same. Its part of a checkpoint then has rank
// 0's state, and the part `kDifferencesPart` has each rank's entries that differ from those.

namespace lockstep::detail {

struct Difference {
  // The first that differs.
  int rank;
  std::string entry;

  /// This rank's entries that rank 0 lacks, or has with other values.
  StateDict own;
};

/// Nothing, on all ranks, if they have the same state. A collective.
std::optional<Difference> find_difference(const World& world, const Safetensors& state);

/// Adds an object's difference to this rank's file of that part.
void note_difference(StateDict& file, const std::string& object, const Difference& difference);

/// What a checkpoint has of that part for this rank: its own file, and those of the ranks that it inherits from.
class SavedDifferences {
 public:
  /// A collective.
  SavedDifferences(const CheckpointReader& checkpoint, const World& world);

  /// Whether the object differed between the ranks.
  [[nodiscard]] bool has(const std::string& object) const { return objects_.contains(object); }

  /// The object's state on this rank, or on each of those that are gone, given that on rank 0.
  [[nodiscard]] StateDict own_state(const std::string& object, const StateDict& of_rank_zero) const;
  [[nodiscard]] std::vector<StateDict> inherited_states(const std::string& object, const StateDict& of_rank_zero) const;

 private:
  StateDict objects_;  ///< Rank 0's file, which only names them.
  StateDict own_;
  std::vector<StateDict> inherited_;
};

}  // namespace lockstep::detail
