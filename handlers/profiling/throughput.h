#pragma once

#include <cstdint>

#include <lockstep/engine/engine_base.h>

namespace lockstep {

struct ThroughputOptions {
  /// How many of a run's first iterations are left out, since they pay for allocation and kernel selection.
  int64_t warm_up = 10;
};

/// Measures the samples of all ranks for each second spent in iterations: loading, the step and the iteration's
/// handlers, but not epoch-level ones such as evaluation.
class Throughput {
 public:
  explicit Throughput(ThroughputOptions options = {}) : options_(options) {}

  void attach_to(EngineBase& engine) &;

  /// For the latest run in this process. If that ended within the warm-up, those iterations count after all.
  [[nodiscard]] double samples_per_second() const;

 private:
  struct Reading {
    int64_t iteration = 0;
    int64_t samples = 0;
    Seconds time{0};

    static Reading of(const State& state) { return {state.iteration, state.samples, state.times.iterations}; }
  };

  ThroughputOptions options_;
  Reading first_;
  Reading warm_;
  Reading latest_;
};

}  // namespace lockstep
