#pragma once

#include <concepts>
#include <functional>
#include <optional>
#include <string>
#include <utility>

#include <lockstep/distributed/world.h>
#include <lockstep/engine/engine.h>
#include <lockstep/formats/state_dict.h>
#include <lockstep/handlers/metrics/select.h>

namespace lockstep {

/// A metric was read although no rank has had a sample that counts.
class NoSamplesError : public Error {
 public:
  using Error::Error;
};

/// When an attached metric starts afresh, takes in the step's output, and puts its value in `state().metrics`. The
/// default is one value for each epoch. Every run that is not resumed starts afresh too.
struct MetricUsage {
  Triggers reset = Event::EpochStarted;
  Triggers update = Event::IterationCompleted;
  Triggers publish = Event::EpochCompleted;

  /// A value for each batch, or for each so many.
  static MetricUsage per_batch(int64_t batches = 1);

  /// The value over the run so far.
  static MetricUsage running(const Triggers& publish = Event::IterationCompleted);
};

/// What all metrics can do. A metric of one's own derives from Metric.
class MetricBase {
 public:
  virtual ~MetricBase() = default;

  virtual void reset() = 0;

  /// Takes in one batch of this rank, without waiting for a GPU or keeping an autograd graph. Undefined or empty
  /// predictions are a batch with no samples.
  void update(const at::Tensor& predictions, const at::Tensor& targets = {});

  /// The value over all ranks of `world`. A collective, which may be called at any time and any number of times.
  [[nodiscard]] virtual MetricValue compute(const World& world) const = 0;

  /// The value over this rank's samples alone.
  [[nodiscard]] virtual MetricValue compute_local() const = 0;

  /// The state of all the ranks of its engine, which rank 0 takes over on loading. So any rank count can go on.
  [[nodiscard]] virtual StateDict state_dict() const = 0;
  virtual void load_state_dict(const StateDict& state) = 0;

  /// For `engine.attach(name, metric, select, usage)`, where both last arguments are optional. The value goes to
  /// `state().metrics[name]` on every rank, also if the run ends early.
  ///
  /// The step's output, or what `select` makes of it, is a pair of predictions and targets, something with members of
  /// those names, or one tensor or number.
  template <class Batch, class Output, std::invocable<Output&> Select>
  void attach_to(Engine<Batch, Output>& engine, const std::string& name, Select select,
                 const std::optional<MetricUsage>& usage = {}) & {
    attach_handlers(
        engine, name, usage.value_or(default_metric_usage()), [this, select = std::move(select)](EngineBase& running) {
          const auto take = [&](Output& output, int64_t /*piece*/) {
            const auto [predictions, targets] = detail::predictions_and_targets(std::invoke(select, output));
            update(predictions, targets);
          };
          detail::for_each_output(static_cast<Engine<Batch, Output>&>(running), take, [this] { update({}); });
        });
  }

  template <class Batch, class Output>
  void attach_to(Engine<Batch, Output>& engine, const std::string& name,
                 const std::optional<MetricUsage>& usage = {}) & {
    attach_to(engine, name, std::identity(), usage);
  }

 protected:
  /// `kind` names the metric in messages until it is attached.
  explicit MetricBase(std::string kind) : name_(std::move(kind)) {}

  [[nodiscard]] const std::string& name() const { return name_; }

  /// The ranks of its engine. Empty until it is attached.
  [[nodiscard]] const std::optional<World>& engine_world() const { return world_; }

  /// Called without gradients, for every batch, also one with no samples. Of a batch in pieces it gets each piece,
  /// and then no samples for the batch.
  virtual void take_batch(const at::Tensor& predictions, const at::Tensor& targets) = 0;

  /// Called once for each batch, after all that `take_batch` has had of it.
  virtual void end_batch() {}

  /// Called on attaching, before the handlers that update it are added.
  virtual void bind_to_engine(EngineBase& engine, const std::string& name);
  static void bind_part_to_engine(MetricBase& part, EngineBase& engine, const std::string& name) {
    part.bind_to_engine(engine, name);
  }

  [[nodiscard]] virtual MetricUsage default_metric_usage() const { return {}; }

 private:
  using TakeOutput = std::function<void(EngineBase&)>;

  void attach_handlers(EngineBase& engine, const std::string& name, const MetricUsage& usage, TakeOutput take);
  void publish(State& state, const std::string& name, const Event& event) const;

  std::string name_;
  std::optional<World> world_;
};

}  // namespace lockstep
