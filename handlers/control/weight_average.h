#pragma once

#include <map>
#include <optional>
#include <string>

#include <lockstep/distributed/data_parallel.h>
#include <lockstep/engine/engine_base.h>
#include <lockstep/handlers/schedulers/schedule.h>

namespace lockstep {
namespace detail {

/// A text in a WeightAverage's state, unless the checkpoint's score is known not to be that of its weights.
inline constexpr const char* kScoredMark = "lockstep.scored";
inline constexpr const char* kSurelyScored = "yes";

}  // namespace detail

struct WeightAverageOptions {
  /// The share of the average that each update keeps, from 0 to 1: a number, or a schedule over the updates.
  Schedule decay = 0.9998;

  /// Also averages floating-point buffers, such as batch-norm statistics. Otherwise the model's own are used.
  bool buffers = false;

  /// By default after a supervised trainer's optimizer step, and any other engine's iteration.
  std::optional<Trigger> update;
};

/// An exponential moving average of a model's weights, kept beside them in at least float32. It starts as a copy of
/// them, and again with each run that is not resumed, or whose checkpoint lacks it. Use it in the same way on every
/// rank. It is sharded if the parameters are, and its state is then only for a Checkpointer. Parameters that were
/// frozen when the model was wrapped are left out.
class WeightAverage {
 public:
  /// While it lives, the model has the averaged weights. Afterwards it has its own again, to the bit.
  class Swap {
   public:
    Swap(const Swap&) = delete;
    Swap& operator=(const Swap&) = delete;
    ~Swap() { average_.restore(); }

   private:
    friend class WeightAverage;
    explicit Swap(WeightAverage& average) : average_(average) { average_.install(); }

    WeightAverage& average_;
  };

  explicit WeightAverage(DataParallelBase model, WeightAverageOptions options = {});
  WeightAverage(WeightAverage&&) = default;
  WeightAverage& operator=(WeightAverage&&) = default;

  void attach_to(EngineBase& trainer) &;

  /// Moves the average towards the model's weights, without waiting for a GPU. For a loop of one's own.
  void update();

  /// With `buffers` on it is a collective, which gives all ranks rank 0's. So are both swaps of sharded parameters.
  [[nodiscard]] Swap swap_in() & { return Swap(*this); }

  /// Makes each run of `evaluator` use the averaged weights.
  void use_in(EngineBase& evaluator) &;

  [[nodiscard]] StateDict state_dict() const;
  void load_state_dict(const StateDict& state);

  // For checkpoints.
  [[nodiscard]] std::function<StateDict()> detail_sharded_saver() const {
    return [this] { return state_dict(); };
  }

 private:
  void restart();
  void install();
  void restore();
  void check_not_installed(const char* action) const;
  [[nodiscard]] double decay() const;
  [[nodiscard]] TensorMap averaged_weights() const;

  /// Whether the latest score is that of the averaged weights. Nothing if it could be either.
  [[nodiscard]] std::optional<bool> was_scored() const;

  DataParallelBase model_;
  WeightAverageOptions options_;
  int64_t updates_ = 0;
  bool has_history_ = false;  ///< Whether it has been updated or loaded.
  TensorMap averages_;
  TensorMap weights_;                   ///< Views of the model's, so that an update need not walk its modules.
  std::optional<TensorMap> displaced_;  ///< The model's own weights, while the averages are in it.

  // Engines are known by their states, which stay in place.
  std::map<const State*, bool> had_averages_;  ///< For each evaluator, whether its latest run had them.
  const State* trainer_ = nullptr;
  const State* score_source_ = nullptr;
  bool has_been_swapped_in_ = false;
};

}  // namespace lockstep
