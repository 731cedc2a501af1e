#pragma once

#include <optional>

#include <lockstep/handlers/checkpointer.h>
#include <lockstep/handlers/control/history.h>
#include <lockstep/handlers/control/stop_on_nan.h>
#include <lockstep/handlers/profiling/throughput.h>
#include <lockstep/handlers/progress_bar.h>
#include <lockstep/handlers/schedulers/scheduler.h>

namespace lockstep {

struct DefaultOptions {
  /// For a Checkpointer that saves every so many epochs, at the end, and on a signal.
  std::filesystem::path folder = "checkpoints";
  bool resume = false;
  int64_t every_epochs = 1;

  /// For a Scheduler of the learning rate. Without one the rate stays as it is.
  std::optional<Schedule> schedule;
};

/// Those of a trainer's default handlers that have something to say. They live as long as the trainer.
struct DefaultHandlers {
  History& history;
  const Throughput& throughput;
  const StopOnNan& stop_on_nan;
};

/// Attaches the usual set: a Scheduler if there is a schedule, StopOnNan, a ProgressBar, Throughput, History and a
/// Checkpointer. A handler of one of the last five types that the trainer already has takes the default's place, with
/// its own options. A run that diverges throws Diverged.
template <class Batch, class Output>
DefaultHandlers attach_defaults(Engine<Batch, Output>& trainer, const DefaultOptions& options = {}) {
  const auto provide = [&]<class Handler>(Handler handler) -> Handler& {
    const std::vector<Handler*> own = trainer.template attached_handlers<Handler>();
    return own.empty() ? trainer.attach(std::move(handler)) : *own.front();
  };
  if (options.schedule) trainer.attach(Scheduler(*options.schedule));
  StopOnNan& stop_on_nan = provide(StopOnNan());
  stop_on_nan.fail_runs();
  provide(ProgressBar());
  const Throughput& throughput = provide(Throughput());
  History& history = provide(History());
  provide(Checkpointer({.folder = options.folder, .resume = options.resume, .every_epochs = options.every_epochs}));
  return {history, throughput, stop_on_nan};
}

}  // namespace lockstep
