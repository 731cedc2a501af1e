#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include <lockstep/engine/engine_base.h>

namespace lockstep {

struct ThroughputOptions {
  /// How many of a run's first iterations are left out, since they pay for allocation and kernel selection.
  int64_t warm_up = 10;

  /// Makes rank 0 print the figures of each so many iterations, and a summary when the run completes.
  std::optional<int64_t> print_every;
};

/// Measures the samples of all ranks for each second spent in iterations: loading, the step and the iteration's
/// handlers, but not epoch-level ones such as evaluation.
class Throughput {
 public:
  explicit Throughput(ThroughputOptions options = {});

  void attach_to(EngineBase& engine) &;

  // For the latest run in this process. If that ended within the warm-up, those iterations count after all.

  [[nodiscard]] double samples_per_second() const { return whole().samples_per_second(); }

  /// This rank's means.
  [[nodiscard]] Seconds fetch_time() const { return whole().mean(&Times::fetch); }
  [[nodiscard]] Seconds step_time() const { return whole().mean(&Times::step); }

 private:
  struct Reading {
    int64_t iteration = 0;
    int64_t samples = 0;
    Times times;

    static Reading of(const State& state) { return {state.iteration, state.samples, state.times}; }
  };

  struct Stretch {
    const Reading& from;
    const Reading& to;

    [[nodiscard]] double samples_per_second() const;
    [[nodiscard]] Seconds mean(Seconds Times::* part) const;
    [[nodiscard]] std::string describe() const;
  };

  void read(const State& state, EngineHooks::Boundary::After after);
  [[nodiscard]] Stretch whole() const { return {latest_.iteration > warm_.iteration ? warm_ : first_, latest_}; }

  ThroughputOptions options_;
  Reading first_;
  Reading warm_;
  Reading printed_;
  Reading latest_;
};

}  // namespace lockstep
