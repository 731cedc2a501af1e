#pragma once

#include <optional>
#include <string>

#include <lockstep/handlers/metrics/metric.h>

namespace lockstep {

/// How many things, such as tokens, all ranks get through in a second of the engine's clock. Each update is this
/// rank's count, as one number. By default it spans an epoch, and is published after each iteration.
class Frequency final : public Metric {
 public:
  Frequency() : Metric("Frequency") {}

 private:
  void take_batch(const at::Tensor& count, const at::Tensor& targets) override;
  void end_batch() override;
  void accumulate(const at::Tensor& count, const at::Tensor& targets) override;
  [[nodiscard]] MetricValue finish(const TensorMap& totals) const override;
  void bind_to_engine(EngineBase& engine, const std::string& name) override;
  [[nodiscard]] MetricUsage default_metric_usage() const override { return {.publish = Event::IterationCompleted}; }

  std::optional<Seconds> lap_start_;  ///< Empty while the engine does anything but iterate.
  Seconds lap_{0};                    ///< The latest iteration, from the end of the one before.
};

}  // namespace lockstep
