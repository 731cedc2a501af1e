#include <lockstep/trackers/log_handlers.h>

#include <algorithm>
#include <map>
#include <memory>
#include <set>

#include <c10/core/GradMode.h>

#include <lockstep/core/log.h>
#include <lockstep/core/tensor_text.h>
#include <lockstep/core/widen.h>

namespace lockstep {

using detail::fail;

namespace {

std::string prefix_of(const std::string& tag) {
  return tag.empty() ? "" : tag + '/';
}

int64_t step_of(const StepSource& source, const EngineBase& engine) {
  return source ? source() : engine.state().iteration;
}

class OutputWriter {
 public:
  OutputWriter(Logger logger, OutputLogOptions options)
      : logger_(std::move(logger)), options_(std::move(options)), prefix_(prefix_of(options_.tag)) {}

  void operator()(const EngineBase& engine, const NamedValues& outputs) {
    const int64_t step = step_of(options_.step, engine);
    const auto& metrics = engine.state().metrics;
    for (const auto& [name, value] : outputs) {
      if (!metrics.contains(name) || !wants(name)) logger_.log_scalar(prefix_ + name, value, step);
    }
    for (const auto& [name, value] : metrics) {
      if (wants(name)) write_metric(name, value, step);
    }
    if (!options_.metrics) return;
    for (const std::string& name : *options_.metrics) {
      if (!metrics.contains(name)) warn_once(name, "the engine has no such metric at this event");
    }
  }

  void write_metric(const std::string& name, const MetricValue& value, int64_t step) {
    if (value.is_number()) {
      logger_.log_scalar(prefix_ + name, value, step);
    } else if (value.tensor().dim() == 1) {
      const at::Tensor numbers = value.tensor().cpu().to(at::kDouble).contiguous();
      for (int64_t i = 0; i < numbers.numel(); ++i)
        logger_.log_scalar(prefix_ + name + '/' + std::to_string(i), numbers.const_data_ptr<double>()[i], step);
    } else {
      warn_once(name, "it is " + detail::describe(value.tensor()) + ", not a number or a row of them");
    }
  }

 private:
  [[nodiscard]] bool wants(const std::string& metric) const {
    return !options_.metrics || std::ranges::count(*options_.metrics, metric) > 0;
  }

  void warn_once(const std::string& metric, const std::string& reason) {
    if (warned_.insert(metric).second) log::warning("cannot log the metric ", quote(metric), ": ", reason);
  }

  Logger logger_;
  OutputLogOptions options_;
  std::string prefix_;
  std::set<std::string> warned_;
};

/// Logs each result of a trainer's metrics once, at the iteration that gave it, whatever the order of the handlers.
class TrainingWriter {
 public:
  TrainingWriter(const Logger& logger, int64_t every) : writer_(logger, {.tag = "training"}), every_(every) {}

  void write_outputs(const EngineBase& trainer) {
    take_in(trainer.state(), /*is_of_iteration=*/true);
    for (const auto& [name, value] : trainer.output_values()) {
      outputs_.insert(name);
      if (!of_iterations_.contains(name)) writer_.write_metric(name, value, trainer.state().iteration);
    }
  }

  void pass(const EngineBase& trainer, const EngineHooks::Boundary& boundary) {
    using After = EngineHooks::Boundary::After;
    const State& state = trainer.state();
    if (boundary.after == After::Run) return;  // A Completed handler may have finished the logger.
    take_in(state, boundary.after == After::Iteration);
    if (boundary.after == After::Start && state.resumed) unwritten_.clear();
    if (boundary.after != After::Iteration || state.iteration % every_ == 0) write_metrics();
  }

  void complete(const EngineBase& trainer) {
    take_in(trainer.state(), /*is_of_iteration=*/false);
    for (const auto& [name, step] : std::exchange(written_at_, {})) {
      if (step == trainer.state().iteration) unwritten_.erase(name);  // A run that is cut short publishes all again.
    }
    write_metrics();
  }

 private:
  void take_in(const State& state, bool is_of_iteration) {
    for (const auto& [name, value] : state.metrics) {
      if (std::exchange(serials_[name], value.detail_serial()) == value.detail_serial()) continue;
      if (is_of_iteration) of_iterations_.insert(name);
      unwritten_[name] = {value, state.iteration};
    }
  }

  void write_metrics() {
    for (const auto& [name, result] : std::exchange(unwritten_, {})) {
      const bool is_taken = outputs_.contains(name) && !of_iterations_.contains(name);
      writer_.write_metric(is_taken ? name + "_epoch" : name, result.first, result.second);
      written_at_[name] = result.second;
    }
  }

  OutputWriter writer_;
  int64_t every_;
  std::map<std::string, uint64_t> serials_;
  std::map<std::string, std::pair<MetricValue, int64_t>> unwritten_;
  std::map<std::string, int64_t> written_at_;
  std::set<std::string> outputs_;
  std::set<std::string> of_iterations_;  ///< The metrics that take the place of an output of their name.
};

at::Tensor norm_of(const at::Tensor& tensor) {
  return detail::at_least_float32(tensor).norm();
}

/// Logs one tensor for each parameter: its weights, or its gradient.
class TensorWriter {
 public:
  TensorWriter(Logger logger, const std::string& kind, TensorLogOptions options)
      : logger_(std::move(logger)),
        options_(std::move(options)),
        reduction_(options_.reduction.value_or(TensorReduction{"norm", norm_of})),
        prefix_(prefix_of(options_.tag) + kind + (options_.histograms ? "" : '_' + reduction_.name) + '/') {
    if (options_.histograms && options_.reduction) fail("choose a reduction or histograms of the ", kind, ", not both");
    if (reduction_.name.empty() || !reduction_.function) fail("a reduction needs a name and a function");
  }

  void write(const EngineBase& engine, const std::vector<NamedTensor>& tensors) const {
    const c10::NoGradGuard no_grad;
    const int64_t step = step_of(options_.step, engine);
    std::vector<NamedTensor> reduced;
    for (const auto& [parameter, tensor] : tensors) {
      if (!tensor.defined() || (options_.filter && !options_.filter(parameter))) continue;
      std::string path = parameter;
      std::ranges::replace(path, '.', '/');
      if (options_.histograms) {
        logger_.log_histogram(prefix_ + path, tensor, step);
        continue;
      }
      const at::Tensor number = reduction_.function(tensor.detach());
      if (!number.defined() || number.numel() != 1) {
        fail("the reduction ", quote(reduction_.name), " must give one number, but for ", quote(parameter), " it gave ",
             detail::describe(number));
      }
      reduced.push_back({prefix_ + path, number});
    }
    // Only now, so that a GPU has all the reductions in its queue before the first wait.
    for (const auto& [name, number] : reduced) logger_.log_scalar(name, number.item<double>(), step);
  }

 private:
  Logger logger_;
  TensorLogOptions options_;
  TensorReduction reduction_;
  std::string prefix_;
};

}  // namespace

StepSource iteration_of(const EngineBase& engine) {
  return [&state = engine.state()] { return state.iteration; };
}

StepSource epoch_of(const EngineBase& engine) {
  return [&state = engine.state()] { return state.epoch; };
}

std::function<void(const EngineBase&, const NamedValues&)> detail::output_writer(Logger logger,
                                                                                 OutputLogOptions options) {
  return OutputWriter(std::move(logger), std::move(options));
}

LogHandler log_output(const Logger& logger, const OutputLogOptions& options) {
  return [logger, output = options.output, write = detail::output_writer(logger, options)](const EngineBase& engine) {
    if (logger.is_writing()) write(engine, output ? engine.output_values() : NamedValues());
  };
}

LogHandler log_optimizer(const Logger& logger, const Optimizer& optimizer, OptimizerLogOptions options) {
  if (optimizer.group_count() > 0) static_cast<void>(optimizer.option(0, options.option));  // A wrong name throws now.
  const std::string prefix = prefix_of(options.tag) + options.option + "/group_";
  return [logger, &optimizer, prefix, options = std::move(options)](const EngineBase& engine) {
    if (!logger.is_writing()) return;
    const int64_t step = step_of(options.step, engine);
    for (size_t group = 0; group < optimizer.group_count(); ++group)
      logger.log_scalar(prefix + std::to_string(group), optimizer.option(group, options.option), step);
  };
}

LogHandler log_weights(const Logger& logger, const DataParallelBase& model, TensorLogOptions options) {
  return [logger, model, writer = TensorWriter(logger, "weights", std::move(options))](const EngineBase& engine) {
    if (logger.is_writing()) writer.write(engine, model.named_parameters());
  };
}

LogHandler log_gradients(const Logger& logger, const DataParallelBase& model, TensorLogOptions options) {
  return [logger, replica = model,
          writer = TensorWriter(logger, "grads", std::move(options))](const EngineBase& engine) mutable {
    replica.finish_gradients();
    if (!logger.is_writing()) return;
    std::vector<NamedTensor> gradients = replica.named_parameters();
    for (NamedTensor& entry : gradients) entry.tensor = entry.tensor.grad();
    writer.write(engine, gradients);
  };
}

void log_training(const Logger& logger, EngineBase& trainer, const TrainingLogOptions& options) {
  const Trigger started = Event::IterationStarted.every(options.every);
  logger.attach_to(trainer);
  if (!logger.is_writing()) return;

  auto optimizers = options.optimizers;
  if (optimizers.empty() && trainer.optimizer() != nullptr) optimizers.emplace_back("", *trainer.optimizer());
  for (const auto& [tag, optimizer] : optimizers)
    trainer.on(started, "log_optimizer", log_optimizer(logger, optimizer, {.tag = tag}));
  const auto writer = std::make_shared<TrainingWriter>(logger, options.every);
  trainer.on(Event::IterationCompleted.every(options.every), "log_output",
             [writer](const EngineBase& engine) { writer->write_outputs(engine); });
  trainer.on(Event::Completed, "log_output", [writer](const EngineBase& engine) { writer->complete(engine); });
  // First, so that a checkpoint at the same boundary finds these points queued.
  auto& hooks = trainer.hooks().at_boundary;
  hooks.emplace(hooks.begin(), std::bind_front(&TrainingWriter::pass, writer));
  for (const auto& [tag, evaluator] : options.evaluators) {
    evaluator.get().on(Event::Completed, "log_output",
                       log_output(logger, {.tag = tag, .output = false, .step = iteration_of(trainer)}));
  }
}

void log_training(const Logger& logger, EngineBase& trainer, EngineBase& evaluator, TrainingLogOptions options) {
  options.evaluators.emplace_back("validation", evaluator);
  log_training(logger, trainer, options);
}

}  // namespace lockstep
