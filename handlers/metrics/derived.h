#pragma once

#include <concepts>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include <lockstep/handlers/metrics/metric_base.h>

namespace lockstep {

/// A function of the values of other metrics, which it owns and feeds with each of its batches.
class DerivedMetric final : public MetricBase {
 public:
  /// `function` takes a MetricValue, or a `double`, for each part, and returns a number or a tensor.
  template <class Function, std::derived_from<MetricBase>... Parts>
    requires(sizeof...(Parts) > 0)
  explicit DerivedMetric(Function function, Parts... parts)
      : MetricBase("DerivedMetric"), function_(spread(std::move(function), std::index_sequence_for<Parts...>())) {
    (parts_.push_back(std::make_unique<Parts>(std::move(parts))), ...);
  }

  void reset() override;
  [[nodiscard]] MetricValue compute(const World& world) const override;
  [[nodiscard]] MetricValue compute_local() const override;
  [[nodiscard]] StateDict state_dict() const override;
  void load_state_dict(const StateDict& state) override;

 private:
  using OfValues = std::function<MetricValue(const std::vector<MetricValue>&)>;

  template <class Function, size_t... Indices>
  static OfValues spread(Function function, std::index_sequence<Indices...> /*indices*/) {
    return [function = std::move(function)](const std::vector<MetricValue>& values) -> MetricValue {
      return function(values[Indices]...);
    };
  }

  void take_batch(const at::Tensor& predictions, const at::Tensor& targets) override;
  void bind_to_engine(EngineBase& engine, const std::string& name) override;
  [[nodiscard]] MetricValue apply(const std::function<MetricValue(const MetricBase&)>& read) const;

  OfValues function_;
  std::vector<std::unique_ptr<MetricBase>> parts_;
};

}  // namespace lockstep
