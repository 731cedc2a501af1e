#pragma once

// Handlers that feed a Logger, for `engine.on(event, handler)`. Add them on every rank.

#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <lockstep/distributed/data_parallel.h>
#include <lockstep/engine/engine.h>
#include <lockstep/trackers/logger.h>

namespace lockstep {

using LogHandler = std::function<void(const EngineBase&)>;

/// Gives the step at which a handler logs. Without one, that is the iteration of the engine that fired the event.
using StepSource = std::function<int64_t()>;

/// The engine must outlive the handler.
StepSource iteration_of(const EngineBase& engine);
StepSource epoch_of(const EngineBase& engine);

struct OutputLogOptions {
  std::string tag;

  /// By default all of them. A metric with a value for each class is logged as "NAME/0", "NAME/1" and so on.
  std::optional<std::vector<std::string>> metrics;

  /// Whether to log the numbers in the step's output too. A metric of the same name takes an output's place.
  bool output = true;

  StepSource step;
};

namespace detail {

std::function<void(const EngineBase&, const NamedValues& outputs)> output_writer(Logger logger,
                                                                                 OutputLogOptions options);

}  // namespace detail

/// Logs "TAG/NAME" for the engine's outputs and metrics. A bare number is named "output".
LogHandler log_output(const Logger& logger, const OutputLogOptions& options = {});

/// The same for `transform(engine.output())`, which is a number, a tensor of one element or a map of those.
template <class Transform>
auto log_output(const Logger& logger, const OutputLogOptions& options, Transform transform) {
  return [logger, transform = std::move(transform), write = detail::output_writer(logger, options)](auto& engine) {
    if (!logger.is_writing()) return;
    NamedValues values;
    detail::append_values(values, "output", transform(engine.output()));
    if (values.empty()) detail::fail("log_output's transform must give a number, a tensor of one, or a map of those");
    write(engine, values);
  };
}

struct OptimizerLogOptions {
  std::string tag;

  /// See `Optimizer::option`.
  std::string option = "lr";

  StepSource step;
};

/// Logs "TAG/OPTION/group_N" for each parameter group. The optimizer must outlive the handler.
LogHandler log_optimizer(const Logger& logger, const Optimizer& optimizer, OptimizerLogOptions options = {});

/// Makes one number of a tensor.
struct TensorReduction {
  std::string name;
  std::function<at::Tensor(const at::Tensor&)> function;
};

struct TensorLogOptions {
  std::string tag;

  /// By default the 2-norm, named "norm".
  std::optional<TensorReduction> reduction;

  /// Logs a histogram in place of a reduction.
  bool histograms = false;

  /// Chooses parameters by name. By default all are logged.
  std::function<bool(const std::string&)> filter;

  StepSource step;
};

/// Logs "TAG/weights_norm/fc/bias" for a parameter "fc.bias", or the histogram "TAG/weights/fc/bias".
LogHandler log_weights(const Logger& logger, const DataParallelBase& model, TensorLogOptions options = {});

/// The same as "grads_norm" and "grads", for the parameters that have a gradient. It is a collective, for an event
/// between `backward` and `zero_grad`, such as `kOptimizerStepped`.
LogHandler log_gradients(const Logger& logger, const DataParallelBase& model, TensorLogOptions options = {});

struct TrainingLogOptions {
  /// Iterations between the trainer's points.
  int64_t every = 1;

  /// Each with its tag. By default the trainer's own, without one.
  std::vector<std::pair<std::string, std::reference_wrapper<const Optimizer>>> optimizers;

  /// Each with its tag.
  std::vector<std::pair<std::string, std::reference_wrapper<EngineBase>>> evaluators;
};

/// Attaches `logger` to `trainer`, and logs the usual things at the trainer's iteration: its outputs and each new
/// result of its metrics as "training", the learning rates, and each evaluator's metrics when it completes.
void log_training(const Logger& logger, EngineBase& trainer, const TrainingLogOptions& options = {});

/// The same with one evaluator, tagged "validation".
void log_training(const Logger& logger, EngineBase& trainer, EngineBase& evaluator, TrainingLogOptions options = {});

}  // namespace lockstep
