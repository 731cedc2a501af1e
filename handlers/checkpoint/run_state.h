#pragma once

#include <functional>
#include <set>

#include <lockstep/engine/engine_base.h>
#include <lockstep/handlers/checkpoint/run_state/frozen_weights.h>
#include <lockstep/handlers/checkpoint/snapshot.h>
#include <lockstep/handlers/checkpoint/store/reader.h>

namespace lockstep::detail {

/// What a checkpoint holds: the engine's own state, all that it tracks, and the ranks' random generators. Each function
/// takes the engine, which may have moved between runs, and is a collective.
class RunState {
 public:
  /// Throws now what would otherwise spoil the first save or the resume: ranks that track different objects or differ
  /// in their identity, or an object that cannot give its state. A buffer that holds NaN now is taken to mean that.
  RunState(EngineBase& engine, World world);

  [[nodiscard]] bool has_sharded_parameters() const { return has_sharded_parameters_; }

  /// Names a weight in which training has left NaN or infinity, if there is one. The weights are those of each tracked
  /// model, and the parameters in any other tracked object's state.
  [[nodiscard]] std::optional<std::string> find_spoilt_weight(const EngineBase& engine) const;

  /// Of a user's shared object that differs between the ranks it keeps each rank's, and says so once.
  [[nodiscard]] Snapshot snapshot(EngineBase& engine);

  /// Loads all but the generators. Throws a list of all that does not fit, or that the checkpoint is of another job.
  /// Unless `strict`, the latter and a part that only one side has are warnings.
  void restore(EngineBase& engine, const CheckpointReader& checkpoint, bool strict);

  /// Loads the generators that `restore` has left, if any.
  void restore_generators(const EngineBase& engine);

 private:
  World world_;
  FrozenWeights frozen_;
  bool has_sharded_parameters_ = false;
  std::map<std::string, std::set<std::string>> may_hold_nan_;  ///< For each tracked object that has weights.
  std::set<std::string> differing_objects_;
  std::optional<StateDict> generators_;
};

/// What puts back all that the engine tracks, and the generators, but not the engine's own state. Each rank keeps a
/// copy, or its share of one, so that calls no collective unless a tracked object does. This is a collective.
std::function<void()> remember_run(EngineBase& engine, const World& world);

}  // namespace lockstep::detail
