#pragma once

#include <string>
#include <utility>
#include <vector>

#include <lockstep/engine/loss.h>
#include <lockstep/handlers/metrics/metric_base.h>
#include <lockstep/handlers/metrics/totals.h>

namespace lockstep {

/// A value computed from running totals, which are combined across ranks only when it is read. So it is that of one
/// process for any split of the data, ranks with no samples included.
///
/// A metric of one's own overrides `accumulate`, which feeds the totals, and `finish`.
class Metric : public MetricBase {
 public:
  void reset() final { totals_ = {}; }
  [[nodiscard]] MetricValue compute(const World& world) const final;
  [[nodiscard]] MetricValue compute_local() const final;
  [[nodiscard]] StateDict state_dict() const final;
  void load_state_dict(const StateDict& state) final;

 protected:
  explicit Metric(std::string kind = "a metric") : MetricBase(std::move(kind)) {}

  /// Called without gradients, for a batch that has samples.
  virtual void accumulate(const at::Tensor& predictions, const at::Tensor& targets) = 0;

  /// `totals` holds those of all batches and ranks, on the CPU.
  [[nodiscard]] virtual MetricValue finish(const TensorMap& totals) const = 0;

  // Totals combine element by element, in float64, on the tensor's device and without waiting for it.

  void add(const std::string& total, const at::Tensor& amount);
  void add(const std::string& total, double amount);

  /// Adds 1 to a total of this shape at each of the flat `places` for which `holds` is true. They must be in range.
  void count_at(const std::string& total, at::IntArrayRef shape, const at::Tensor& places, const at::Tensor& holds);

  void keep_least(const std::string& total, const at::Tensor& candidate);
  void keep_greatest(const std::string& total, const at::Tensor& candidate);

  /// Makes `total` three numbers for all the elements of all `values`: their count, their mean, and the sum of their
  /// squared distances from that.
  void keep_moments(const std::string& total, const at::Tensor& values);

  /// Keeps a copy of the rows, in their own type. They come back in an order that all totals share.
  void append(const std::string& total, const at::Tensor& rows);

  /// Makes it an error to read the metric if `holds` is false anywhere. The message has the rank, the `values` there,
  /// and `rule`, such as "positive targets".
  void require(const at::Tensor& holds, const at::Tensor& values, const std::string& rule);

  struct Labels {
    at::Tensor indices;  ///< int64, and in range whatever the targets were, so safe to index with.
    at::Tensor counted;  ///< False where the target is ignored.
  };

  /// `targets` as class indices. Those that are out of range are reported as by `require`.
  Labels labels_of(const at::Tensor& targets, int64_t classes, int64_t ignored_target = kIgnoredTarget);

  /// Views of the predictions, and of targets of their shape, with the classes or labels along dimension 1.
  [[nodiscard]] std::pair<at::Tensor, at::Tensor> with_classes_second(const at::Tensor& predictions,
                                                                      const at::Tensor& targets,
                                                                      ClassDim class_dim) const;

  /// The quotient of two totals. Throws NoSamplesError if the second, which counts samples, is 0.
  [[nodiscard]] double mean(const at::Tensor& sum, const at::Tensor& count) const;
  void require_samples(const at::Tensor& count) const;

  /// Throws an error that gives both shapes. `wanted` completes "needs".
  [[noreturn]] void fail_on_shapes(const std::string& wanted, const at::Tensor& predictions,
                                   const at::Tensor& targets) const;

  void take_batch(const at::Tensor& predictions, const at::Tensor& targets) override;

 private:
  friend class RunningAverage;

  void put(detail::Totals::Kind kind, const std::string& total, const at::Tensor& amount);
  [[nodiscard]] detail::Totals merge(const std::vector<TensorMap>& of_ranks) const;

  /// `of_ranks` is every rank's saved totals, or this rank's alone.
  [[nodiscard]] MetricValue value_of(const std::vector<TensorMap>& of_ranks) const;

  detail::Totals totals_;
};

namespace detail {

/// Whether `scores` is [N, classes, ...] for `targets` [N, ...].
bool are_class_scores(const at::Tensor& scores, const at::Tensor& targets);

/// Whether the shapes are equal, or differ as [N, 1, ...] does from [N, ...].
bool are_alike(const at::Tensor& predictions, const at::Tensor& targets);

}  // namespace detail
}  // namespace lockstep
