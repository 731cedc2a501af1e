#pragma once

#include <optional>
#include <string>
#include <utility>

#include <lockstep/core/state_dict.h>
#include <lockstep/distributed/world.h>
#include <lockstep/engine/engine.h>

namespace lockstep {

/// A value computed from running totals, which are added up across ranks only when it is read. So it is exactly that of
/// one process for any split of the data, ranks with no samples included.
///
/// A metric of one's own overrides `accumulate`, which calls `add`, and `finish`.
class Metric {
 public:
  virtual ~Metric() = default;

  void reset() { totals_.clear(); }

  /// Takes in one batch of this rank. Undefined or empty predictions are a batch with no samples.
  void update(const at::Tensor& predictions, const at::Tensor& targets);

  /// The value over all ranks of `world`, and an error if none has had a sample. A collective, which changes nothing.
  [[nodiscard]] MetricValue compute(const World& world) const;

  /// The value over this rank's samples alone.
  [[nodiscard]] MetricValue compute_local() const;

  /// For `engine.attach(name, metric)`: it starts afresh with each epoch, and at EpochCompleted, or if the run ends
  /// sooner, its value goes to `state().metrics[name]` on every rank. `select` picks a pair of predictions and targets
  /// from the step's output, unless that has members of those names.
  template <class Batch, class Output, class Select>
  void attach_to(Engine<Batch, Output>& engine, const std::string& name, Select select) & {
    engine.on(Event::IterationCompleted, name, [this, select = std::move(select)](Engine<Batch, Output>& running) {
      const auto& [predictions, targets] = select(running.output());
      update(predictions, targets);
    });
    attach_epoch_handlers(engine, name);
  }

  template <class Batch, class Output>
  void attach_to(Engine<Batch, Output>& engine, const std::string& name) & {
    attach_to(engine, name, [](const Output& output) { return std::pair(output.predictions, output.targets); });
  }

  /// The totals of all the ranks of its engine, which rank 0 takes over on loading. So any rank count can go on.
  [[nodiscard]] StateDict state_dict() const;
  void load_state_dict(const StateDict& state);

 protected:
  /// `kind` names the metric in messages.
  explicit Metric(std::string kind) : name_(std::move(kind)) {}

  /// Called without gradients, for a batch that has samples.
  virtual void accumulate(const at::Tensor& predictions, const at::Tensor& targets) = 0;

  /// `totals` holds what was passed to `add`, summed in float64 on the CPU.
  [[nodiscard]] virtual MetricValue finish(const TensorMap& totals) const = 0;

  /// Adds to the named total. A tensor is summed element by element, where it is, so that its device is not waited for.
  void add(const std::string& total, const at::Tensor& amount);
  void add(const std::string& total, double amount);

  /// The quotient of two totals, or an error if the second, which counts samples, is 0.
  [[nodiscard]] double mean(const at::Tensor& sum, const at::Tensor& count) const;

  [[nodiscard]] const std::string& name() const { return name_; }

 private:
  void attach_epoch_handlers(EngineBase& engine, const std::string& name);
  [[nodiscard]] TensorMap merge(const World& world) const;
  [[nodiscard]] MetricValue value_of(const TensorMap& totals) const;

  std::string name_;
  TensorMap totals_;
  std::optional<World> world_;
};

}  // namespace lockstep
