#pragma once

#include <cstdint>
#include <functional>
#include <utility>
#include <vector>

#include <lockstep/engine/engine.h>

namespace lockstep {

struct RateFinderOptions {
  // The rates of group 0. The other groups keep their ratio to it.
  double start = 1e-7;
  double end = 10;

  /// Optimizer steps. The data starts again if it has too few batches.
  int64_t steps = 100;

  /// Raises the rate by equal amounts, not by equal factors.
  bool linear = false;

  /// The share of the smoothed loss that each step keeps, from 0 to below 1.
  double smoothing = 0.95;

  /// The sweep ends once the smoothed loss is this many times its lowest, or is not finite.
  double divergence = 5;
};

/// What a sweep saw. It is the same on every rank.
struct RateSweep {
  std::vector<double> rates;
  std::vector<double> losses;  ///< Smoothed.
  bool diverged = false;

  /// The rate at which the loss fell fastest, before it was lowest. Throws if it did not fall.
  [[nodiscard]] double suggestion() const;
};

namespace detail {

RateSweep sweep_rates(EngineBase& trainer, const RateFinderOptions& options, const std::function<void()>& run);

}  // namespace detail

/// Trains at rising learning rates, and then puts back the random generators and all that `trainer` tracks: a
/// supervised trainer's model and optimizer. A collective. They are put back if a step throws too.
///
/// It uses up the engine, so make one for it, without handlers. An engine of one's own needs `set_optimizer`, must
/// track what its step changes, and must have the loss as its output or under the name "loss".
template <class Batch, class Output, class Data>
RateSweep find_learning_rate(Engine<Batch, Output> trainer, Data&& data, const RateFinderOptions& options = {}) {
  return detail::sweep_rates(trainer, options,
                             [&] { trainer.run(std::forward<Data>(data), {.max_iterations = INT64_MAX}); });
}

}  // namespace lockstep
