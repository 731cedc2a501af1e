#pragma once

#include <concepts>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include <lockstep/handlers/metrics/metric.h>

namespace lockstep {

/// The mean of the rows of all batches: a number for rows [N], and a tensor for [N, ...]. A number is one row.
class Average final : public Metric {
 public:
  Average() : Metric("Average") {}

 private:
  void accumulate(const at::Tensor& values, const at::Tensor& targets) override;
  [[nodiscard]] MetricValue finish(const TensorMap& totals) const override;
};

/// A moving average of another metric's value for each global batch: the first, and from then on `alpha` times itself
/// plus `1 - alpha` times the next. Batches with no samples are passed over. Every rank must update it for each batch.
/// In exact mode, that is once more with no samples, after the pieces.
///
/// It keeps each batch's totals until the next `compute`, so that updates need no collective. `compute_local` is local
/// only in the batches since then. By default it spans the run, and is published after each iteration.
class RunningAverage final : public MetricBase {
  static constexpr double kUsualAlpha = 0.98;

 public:
  template <std::derived_from<Metric> Source>
  explicit RunningAverage(Source source, double alpha = kUsualAlpha)
      : RunningAverage(alpha, std::make_unique<Source>(std::move(source))) {}

  /// Of each batch's Average.
  explicit RunningAverage(double alpha = kUsualAlpha) : RunningAverage(Average(), alpha) {}

  void reset() override;
  [[nodiscard]] MetricValue compute(const World& world) const override;
  [[nodiscard]] MetricValue compute_local() const override;
  [[nodiscard]] StateDict state_dict() const override;
  void load_state_dict(const StateDict& state) override;

 private:
  RunningAverage(double alpha, std::unique_ptr<Metric> source);

  void take_batch(const at::Tensor& predictions, const at::Tensor& targets) override;
  void end_batch() override;
  void bind_to_engine(EngineBase& engine, const std::string& name) override;
  [[nodiscard]] MetricUsage default_metric_usage() const override { return MetricUsage::running(); }

  /// The average after the pending batches of `world`, or of this rank. Undefined if there has been no sample.
  [[nodiscard]] at::Tensor advance(const std::optional<World>& world) const;
  [[nodiscard]] MetricValue checked(const at::Tensor& average) const;

  double alpha_;
  std::unique_ptr<Metric> source_;

  // Reading moves batches from the second into the first, which does not change the value.
  mutable at::Tensor combined_;
  mutable std::vector<detail::Totals> pending_;
};

}  // namespace lockstep
