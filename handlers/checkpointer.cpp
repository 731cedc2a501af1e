#include <lockstep/handlers/checkpointer.h>

#include <lockstep/core/log.h>
#include <lockstep/distributed/startup/progress.h>
#include <lockstep/handlers/checkpoint/policy.h>
#include <lockstep/handlers/checkpoint/policy/reserve.h>
#include <lockstep/handlers/checkpoint/ranks.h>
#include <lockstep/handlers/checkpoint/run_state.h>
#include <lockstep/handlers/checkpoint/saving_event.h>
#include <lockstep/handlers/checkpoint/store.h>

namespace lockstep {

using After = EngineHooks::Boundary::After;
using detail::fail;

namespace {

/// The snapshot is a handler, so that the profilers see what it costs.
const Event kSnapshot("Snapshot", Event::Counter::Iteration);

}  // namespace

/// Whenever the policy says so, it hands the run's state to the store.
class Checkpointer::Wiring {
 public:
  explicit Wiring(CheckpointOptions options) : options_(std::move(options)) {}

  void attach_to(EngineBase& engine) {
    if (engine.world()) world_ = *engine.world();
    policy_.attach_to(engine, world_);
    engine.on(Event::ExceptionRaised, "Checkpointer", [this] { has_run_ = false; });  // A retry is a new start.
    engine.on(kSnapshot, "Checkpointer", [this](EngineBase& running) { take_snapshot(running); });
    engine.hooks().before_run.emplace_back(std::bind_front(&Wiring::before_run, this));
    engine.hooks().at_boundary.emplace_back(std::bind_front(&Wiring::at_boundary, this));
    if (!options_.on_signal) return;
    reserve_.attach_to(engine);
    engine.hooks().detail_before_ending.emplace_back(std::bind_front(&Wiring::before_ending, this));
    engine.hooks().detail_at_inner_boundary.emplace_back(std::bind_front(&Wiring::at_inner_boundary, this));
  }

 private:
  void before_run(EngineBase& engine) {
    stop_within_handler_ = nullptr;
    policy_.begin_run(engine, /*goes_on=*/has_run_);
    if (has_run_) {
      if (engine.state().iteration > 0) return;
      fail(
          "run() would start this engine again from iteration 0, in a folder that has its checkpoints. To train on, "
          "raise max_epochs or max_iterations");
    }
    saved_step_.reset();
    state_.emplace(engine, world_);
    may_copy_ = options_.in_background.value_or(!state_->has_sharded_parameters());
    store_.emplace(world_, options_, may_copy_);
    const std::optional<detail::CheckpointReader> checkpoint = store_->open_to_resume();
    if (checkpoint) {
      state_->restore(engine, *checkpoint, options_.strict);
      saved_step_ = engine.state().iteration;
      if (store_->lacks_copy(*saved_step_)) policy_.request();
    }
    if (const std::optional<std::string> weight = state_->find_spoilt_weight(engine)) {
      fail(*weight, " holds NaN or infinity before training, so no checkpoint could be taken. ",
           checkpoint ? "Remove " + quote(checkpoint->path().string()) +
                            ", whose run had diverged, to go on from an earlier one"
                      : "Start from other weights, or put a mask in a buffer or a frozen parameter");
    }
    has_run_ = true;
  }

  void at_boundary(EngineBase& engine, const EngineHooks::Boundary& boundary) {
    if (stop_within_handler_) std::rethrow_exception(stop_within_handler_);  // The handler has swallowed it.
    if (!store_) fail("a Checkpointer must be attached before its engine's run begins");
    if (boundary.after == After::Start) {
      store_->claim();                     // Only now, so that a job that is refused leaves the folder to its owner.
      state_->restore_generators(engine);  // Only now, since the saved run had its Started handlers behind it.
    }
    const std::optional<detail::SavePolicy::Decision> due = policy_.decide(engine, boundary);
    if (!due) return;
    if (boundary.after == After::Iteration) {
      saved_step_.reset();
      reserve_.note_step(engine.state());
    }
    if (due->saves || boundary.after == After::Run) reserve_.drop();
    const bool is_saved = due->saves && save(engine, *due);
    if (is_saved && boundary.after != After::Start) detail::report_progress(detail::launch_of(world_));
    if (boundary.after == After::Run || policy_.is_stopping()) return finish(engine, is_saved);
    if (!boundary.detail_wants_reserve || !options_.on_signal || !may_copy_ || is_saved || !reserve_.is_empty()) return;
    store_->make_room();
    reserve_.keep(state_->snapshot(engine), /*as_copy=*/true, world_);
  }

  /// For where the reserve has no copy: the end was not foreseen, or there is no memory to spare.
  void before_ending(EngineBase& engine, const Event& event) {
    if (!reserve_.is_empty() || saved_step_ || !engine.hooks().is_between_steps()) return;
    const bool is_needed = engine.detail_handlers().expects_inner_run(event, engine.state(), engine.state().epoch);
    if (world_.labelled("the Checkpointer's reserve").all_reduce(is_needed, ReduceOp::Max))
      reserve_.keep(state_.value().snapshot(engine), /*as_copy=*/false, world_);
  }

  /// Ends a validation at a signal, if the state from before it is at hand. Otherwise the next boundary saves.
  void at_inner_boundary(EngineBase& engine, EngineBase& inner, const EngineHooks::Boundary& boundary) {
    if (stop_within_handler_) std::rethrow_exception(stop_within_handler_);
    if (!policy_.stops_within(inner, boundary)) return;
    if (!saved_step_) {
      std::optional<detail::Snapshot> snapshot = reserve_.take(world_);
      // The checks are of the present weights, which would not have recovered from NaN.
      if (!snapshot || !passes_checks(engine)) return;
      engine.fire(detail::kSavingCheckpoint);
      write(engine, std::move(*snapshot));
    }
    has_run_ = false;  // The event is half done, so only a resume can go on.
    try {
      finish(engine, /*is_saved=*/true);
    } catch (const Stopped&) {
      stop_within_handler_ = std::current_exception();
      throw;
    }
  }

  /// The checkpoints of a run that has diverged would only push out the good ones. So this throws Diverged if the
  /// weights are spoilt, unless a handler has already seen that coming.
  bool passes_checks(EngineBase& engine) {
    if (!policy_.is_fit_to_save(engine)) return false;
    const std::optional<std::string> weight = state_->find_spoilt_weight(engine);
    if (!weight) return true;
    store_->settle();  // A job that has failed would not wait for the last good checkpoint's write.
    throw Diverged("the run has diverged: after iteration ", engine.state().iteration, ", ", *weight,
                   " holds NaN or infinity. It was not saved, and any earlier checkpoints are intact. Try a lower "
                   "learning rate, or clip the gradients");
  }

  /// Returns false if it cannot.
  bool save(EngineBase& engine, detail::SavePolicy::Decision decision) {
    if (!engine.hooks().is_between_steps()) {
      if (world_.rank() == 0)
        log::warning(
            "the run has ended within an optimizer's step, whose gradients no checkpoint holds, so it is not saved");
      return false;
    }
    if (!passes_checks(engine)) return false;
    engine.fire(detail::kSavingCheckpoint);
    under_way_ = decision;
    engine.fire(kSnapshot);
    return true;
  }

  void take_snapshot(EngineBase& engine) {
    const auto [saves, scores] = std::exchange(under_way_, {});
    if (!saves) return;  // Another Checkpointer of this engine fired the event.
    const std::optional<double> score = scores ? policy_.score(engine) : std::nullopt;
    store_->make_room();
    detail::Snapshot snapshot = state_->snapshot(engine);
    snapshot.manifest.score = score;
    snapshot.manifest.lower_is_better = score && options_.keep_best->lower_is_better;
    write(engine, std::move(snapshot));
  }

  void write(const EngineBase& engine, detail::Snapshot snapshot) {
    const int64_t iteration = snapshot.manifest.iteration;
    store_->save(std::move(snapshot));
    policy_.note_saved(engine);
    saved_step_ = iteration;
  }

  void finish(EngineBase& engine, bool is_saved) {
    std::string path = store_->finish();
    // A signal since the last iteration must not be swallowed, or the program would go on to its next phase.
    if (policy_.stops_at_last() && !is_saved) {
      is_saved = save(engine, {.saves = true});
      path = store_->finish();
    }
    policy_.end_run();
    if (!policy_.is_stopping()) return;
    const std::string obstacle = engine.hooks().is_between_steps() ? "has diverged" : "is within a step";
    const char* const advice = options_.resume ? ". Run the same command again to go on" : ". Pass --resume to go on";
    throw Stopped(detail::concat(
        "Stopped by a signal after iteration ", is_saved ? saved_step_.value() : engine.state().iteration,
        is_saved ? ", and saved " + quote(path) : ", and did not save since the run " + obstacle,
        detail::launch_of(world_).is_elastic ? "" : advice));
  }

  CheckpointOptions options_;
  World world_ = World::alone();
  detail::SavePolicy policy_{options_};
  detail::Reserve reserve_;
  std::optional<detail::RunState> state_;
  std::optional<detail::CheckpointStore> store_;

  bool has_run_ = false;
  bool may_copy_ = false;  ///< Whether there is memory for a copy of the state.
  std::optional<int64_t>
      saved_step_;  ///< The latest checkpoint's iteration, until an optimizer step passes a boundary.
  detail::SavePolicy::Decision under_way_;
  std::exception_ptr stop_within_handler_;
};

Checkpointer::Checkpointer(CheckpointOptions options) {
  if (options.folder.empty()) fail("Checkpointer needs a folder");
  if (options.keep_last < 1) fail("Checkpointer's keep_last must be 1 or more, not ", options.keep_last);
  if (options.every && !(*options.every > Seconds(0))) fail("the time between checkpoints must be more than 0");
  if (options.keep_best && (options.keep_best->count < 1 || !options.keep_best->score))
    fail("Checkpointer's keep_best needs a count from 1 up and a score function");
  wiring_ = std::make_shared<Wiring>(std::move(options));
}

void Checkpointer::attach_to(EngineBase& engine) & {
  wiring_->attach_to(engine);
}

}  // namespace lockstep
