#include <lockstep/handlers/checkpointer.h>

#include <algorithm>
#include <cmath>

#include <lockstep/core/log.h>
#include <lockstep/core/version.h>
#include <lockstep/distributed/collectives/dispatch.h>
#include <lockstep/distributed/startup/progress.h>
#include <lockstep/handlers/checkpoint/rank_zero.h>
#include <lockstep/handlers/checkpoint/recovery.h>
#include <lockstep/handlers/checkpoint/reserve.h>
#include <lockstep/handlers/checkpoint/run_state.h>
#include <lockstep/handlers/checkpoint/saving_event.h>
#include <lockstep/handlers/checkpoint/second_copy.h>
#include <lockstep/handlers/checkpoint/stop_signals.h>
#include <lockstep/handlers/checkpoint/weight_check.h>
#include <lockstep/handlers/checkpoint/writer.h>

namespace lockstep {

using After = EngineHooks::Boundary::After;
using detail::concat;
using detail::fail;

namespace {

/// The snapshot is a handler, so that the profilers see what it costs.
const Event kSnapshot("Snapshot", Event::Counter::Iteration);

}  // namespace

class Checkpointer::Keeper {
 public:
  explicit Keeper(CheckpointOptions options) : options_(std::move(options)) {
    if (options_.folder.empty()) fail("Checkpointer needs a folder");
    if (options_.keep_last < 1) fail("Checkpointer's keep_last must be 1 or more, not ", options_.keep_last);
    if (options_.every && !(*options_.every > Seconds(0))) fail("the time between checkpoints must be more than 0");
    if (options_.keep_best && (options_.keep_best->count < 1 || !options_.keep_best->score)) {
      fail("Checkpointer's keep_best needs a count from 1 up and a score function");
    }
  }

  void attach_to(EngineBase& engine) {
    if (engine.world()) world_ = *engine.world();
    const auto want = [this] { wanted_ = true; };
    if (options_.every_iterations)
      engine.on(Event::IterationCompleted.every(*options_.every_iterations), "Checkpointer", want);
    if (options_.every_epochs) engine.on(Event::EpochCompleted.every(*options_.every_epochs), "Checkpointer", want);
    if (options_.keep_best)
      engine.on(options_.keep_best->when, "Checkpointer", [this] { wanted_ = wants_score_ = true; });
    engine.on(Event::IterationCompleted, "Checkpointer", [this](EngineBase& running) { watch(running); });
    engine.on(Event::Interrupt | Event::ExceptionRaised, "Checkpointer", [this] {
      has_earlier_signal_ = has_signal();
      signals_.reset();
      reserve_.reset();
    });
    engine.on(Event::ExceptionRaised, "Checkpointer", [this] { has_run_ = false; });  // A retry is a new start.
    engine.on(kSnapshot, "Checkpointer", [this](EngineBase& running) { take_snapshot(running); });
    engine.hooks().before_run.emplace_back(std::bind_front(&Keeper::before_run, this));
    engine.hooks().at_boundary.emplace_back(std::bind_front(&Keeper::at_boundary, this));
    if (!options_.on_signal) return;
    engine.hooks().detail_before_ending.emplace_back(std::bind_front(&Keeper::before_ending, this));
    engine.hooks().detail_at_inner_boundary.emplace_back(std::bind_front(&Keeper::at_inner_boundary, this));
  }

 private:
  void before_run(EngineBase& engine) {
    stopping_ = false;
    stop_within_handler_ = nullptr;
    last_saved_ = engine.now();
    if (std::exchange(has_run_, true)) {
      if (engine.state().iteration > 0) return;
      fail(
          "run() would start this engine again from iteration 0, in a folder that has its checkpoints. To train on, "
          "raise max_epochs or max_iterations");
    }
    detail::check_run_can_be_saved(engine, world_);
    weights_.emplace(engine, world_);
    writer_.reset();
    second_copy_.reset();
    locked_.reset();
    is_step_saved_ = wanted_ = wants_score_ = false;
    const detail::KeepRule rule{options_.keep_last, options_.keep_best ? options_.keep_best->count : 0,
                                options_.keep_best && options_.keep_best->lower_is_better};
    std::shared_ptr<detail::CheckpointFolder> locked;
    const bool resumes_own = !detail::on_rank_zero_for_all(world_, [&] {
                                locked =
                                    std::make_shared<detail::CheckpointFolder>(options_.folder, rule, lock_patience());
                                return take_over(*locked) ? "resume" : "";
                              }).empty();
    const detail::CopyClaim claim{options_.resume, launch().attempt > 0 ? launch().job_id : ""};
    const bool resumes = detail::fetch_copies(world_, options_.folder, locked.get(), claim) || resumes_own;

    locked_ = locked;
    const auto folder = detail::SharedFolder::probe(world_, options_.folder);
    writer_.emplace(world_, folder, locked, options_.in_background);
    const bool wants_copies = options_.second_copy.value_or(launch().is_elastic);
    const std::optional<detail::Lineage> lineage =
        locked ? detail::Lineage::note_start(options_.folder, wants_copies, options_.resume) : std::nullopt;
    if (lineage) locked->follow(*lineage);
    if (wants_copies && !folder.is_shared)
      second_copy_.emplace(world_, folder, lineage.value_or(detail::Lineage()), rule);
    if (resumes) resume(engine, folder);
    if (const std::optional<std::string> weight = weights_.value().find_spoilt(engine)) {
      fail(*weight, " holds NaN or infinity before training, so no checkpoint could be taken. ",
           is_step_saved_ ? "Remove " + quote(resumed_from_) + ", whose run had diverged, to go on from an earlier one"
                          : "Start from other weights, or put a mask in a buffer or a frozen parameter");
    }
  }

  /// NFS keeps a dead node's lock for a lease of 90 s, which a job that is to go on from that node's work waits out.
  [[nodiscard]] Seconds lock_patience() const {
    return options_.resume || launch().attempt > 0 ? std::min(Seconds(150), 0.75 * world_.timeout()) : Seconds(0);
  }

  [[nodiscard]] const detail::LaunchInfo& launch() const { return detail::Dispatch::job(world_).launch(); }

  void resume(EngineBase& engine, const detail::SharedFolder& folder) {
    const std::optional<std::string> newest = detail::newest_whole(world_, folder, locked_.get());
    if (!newest) {
      return log::info("There is no checkpoint in ", quote(options_.folder.string()),
                       " to resume from, so starting from the beginning");
    }
    const detail::CheckpointReader checkpoint(world_, folder.path / *newest, folder.is_shared);
    generators_ = detail::restore_run(engine, world_, checkpoint, options_.strict);
    log::info("Resuming from ", quote(checkpoint.path().string()), ", after iteration ", engine.state().iteration);
    resumed_from_ = checkpoint.path().string();
    note_saved(engine.state().iteration);
    // It may have been saved by a lone node, or its copy by one that has gone.
    if (second_copy_ && !second_copy_->has(engine.state().iteration)) wanted_ = true;
    const std::string& then = checkpoint.manifest().exact_terms;
    const std::string& now = detail::Dispatch::job(world_).exact_terms();
    if (then == now || world_.rank() != 0) return;
    const auto told = [](const std::string& terms) {
      return terms.empty() ? "not exact" : "exact with " + printable(terms);
    };
    log::warning("this run will not have the bits of one that was never stopped. It is ", told(now),
                 ", and its checkpoint was ", told(then));
  }

  /// Returns whether the run is to go on from the folder's checkpoints.
  [[nodiscard]] bool take_over(detail::CheckpointFolder& folder) const {
    const std::string& job_id = launch().job_id;
    const bool is_owner = !job_id.empty() && detail::FolderLock::owner_of(folder.path()) == job_id;
    const bool resumes = options_.resume || (launch().attempt > 0 && is_owner);
    if (!resumes && !detail::list_checkpoints(options_.folder).empty()) {
      // torchrun gives many jobs one id, and a restart of this one must be refused too.
      if (is_owner) folder.lock().set_owner("");
      fail(quote(options_.folder.string()),
           " holds checkpoints of an earlier run. Pass --resume to go on from the newest, or choose another folder, or "
           "remove that one to start afresh");
    }
    return resumes;
  }

  /// Signals and clocks differ between ranks, so they go through the engine's exchange.
  void watch(EngineBase& engine) {
    catch_signals();  // Again, for a run that goes on after an interrupt.
    if (has_signal()) engine.request_save_and_exit();
    if (options_.every && world_.rank() == 0 && engine.now() - last_saved_ >= *options_.every) request(engine);
    if (!options_.on_signal || !engine.hooks().is_between_steps()) return;
    const int64_t iteration = engine.state().iteration;
    longest_step_ = std::max(longest_step_, iteration - std::exchange(step_began_after_, iteration));
    if (detail::expects_validation(engine, longest_step_)) engine.detail_request_reserve();
  }

  void catch_signals() {
    if (options_.on_signal && !signals_) signals_.emplace(launch().is_elastic);
  }

  [[nodiscard]] bool has_signal() const { return has_earlier_signal_ || (signals_ && detail::StopSignals::received()); }

  void at_boundary(EngineBase& engine, const EngineHooks::Boundary& boundary) {
    if (stop_within_handler_) std::rethrow_exception(stop_within_handler_);  // The handler has swallowed it.
    if (boundary.after == After::Start) {
      // Only now, so that a job that is refused leaves the folder to its owner.
      if (locked_) locked_->lock().set_owner(launch().job_id);
      step_began_after_ = engine.state().iteration;
      // Only now, since the run that was saved had its Started handlers behind it.
      if (const auto saved = std::exchange(generators_, std::nullopt))
        detail::restore_generators(*saved, world_, engine.state().iteration);
      catch_signals();
    }
    const bool is_end = boundary.after == After::Run;
    stopping_ = stopping_ || boundary.wants_exit;
    wanted_ = wanted_ || stopping_ || boundary.wants_save || (is_end && options_.at_end);

    if (!is_end && !engine.hooks().is_between_steps()) return;
    if (boundary.after == After::Iteration) note_step(engine.state());
    if (is_end || wanted_) reserve_.reset();
    const bool is_saved = wanted_ && save(engine);
    if (is_saved && boundary.after != After::Start) detail::report_progress(launch());
    if (is_end || stopping_) return finish(engine, is_saved);
    if (boundary.detail_wants_reserve && !is_saved && !reserve_) copy_for_reserve(engine);
  }

  /// A reserve from before an epoch's last step stays for the handlers of that epoch's end.
  void note_step(const State& state) {
    is_step_saved_ = false;
    const bool ends_epoch = state.iteration_in_epoch == state.epoch_length;
    if (reserve_ && !(ends_epoch && std::exchange(reserve_->may_outlast_step, false))) reserve_.reset();
  }

  void copy_for_reserve(EngineBase& engine) {
    detail::Snapshot snapshot = detail::snapshot_run(engine, world_, differing_objects_);
    if (!writer_.value().may_copy(snapshot) || !detail::can_be_written(snapshot, world_)) return;
    writer_.value().wait();  // So that no two snapshots are in memory at once.
    reserve_ = detail::Reserve::copy_of(manifest_of(engine), std::move(snapshot));
  }

  /// For where no copy was made: the end was not foreseen, or there is no memory to spare.
  void before_ending(EngineBase& engine, const Event& event) {
    if (reserve_ || is_step_saved_ || !engine.hooks().is_between_steps()) return;
    const bool is_needed = engine.detail_handlers().expects_inner_run(event, engine.state(), engine.state().epoch);
    if (!world_.labelled("the Checkpointer's reserve").all_reduce(is_needed, ReduceOp::Max)) return;
    detail::Snapshot snapshot = detail::snapshot_run(engine, world_, differing_objects_);
    if (detail::can_be_written(snapshot, world_))
      reserve_ = detail::Reserve::loan_of(manifest_of(engine), std::move(snapshot));
  }

  /// Ends a validation at a signal, if the state from before it is at hand. Otherwise the next boundary saves.
  void at_inner_boundary(EngineBase& engine, EngineBase& inner, const EngineHooks::Boundary& boundary) {
    if (stop_within_handler_) std::rethrow_exception(stop_within_handler_);
    if (has_signal()) inner.request_save_and_exit();
    stopping_ = stopping_ || boundary.wants_exit;
    if (!boundary.wants_exit || !(is_step_saved_ || save_reserve(engine))) return;
    has_run_ = false;  // The event is half done, so only a resume can go on.
    try {
      finish(engine, /*is_saved=*/true);
    } catch (const Stopped&) {
      stop_within_handler_ = std::current_exception();
      throw;
    }
  }

  bool save_reserve(EngineBase& engine) {
    std::optional<detail::Reserve> reserve = std::exchange(reserve_, std::nullopt);
    if (!reserve || !world_.labelled("the Checkpointer's reserve").all_reduce(reserve->is_intact(), ReduceOp::Min))
      return false;
    if (!passes_checks(engine)) return false;  // Of the present weights, which would not have recovered from NaN.
    engine.fire(detail::kSavingCheckpoint);
    reserve->borrowed.clear();
    write(engine, reserve->manifest, std::move(reserve->snapshot));
    return true;
  }

  bool is_fit_to_save(EngineBase& engine) {
    if (!engine.hooks().is_between_steps()) {
      if (world_.rank() == 0)
        log::warning(
            "the run has ended within an optimizer's step, whose gradients no checkpoint holds, so it is not saved");
      return false;
    }
    return passes_checks(engine);
  }

  /// Throws Diverged if the weights are spoilt, unless a handler such as StopOnNan has already seen that coming.
  bool passes_checks(EngineBase& engine) {
    const auto& checks = engine.hooks().is_fit_to_save;
    const bool is_fit = std::ranges::all_of(checks, [](const auto& check) { return check(); });
    if (!checks.empty() && !world_.labelled("the Checkpointer's check for NaN").all_reduce(is_fit, ReduceOp::Min))
      return false;
    const std::optional<std::string> weight = weights_.value().find_spoilt(engine);
    if (!weight) return true;
    writer_.value().wait();
    if (second_copy_) second_copy_->wait();
    world_.labelled("the last good checkpoint").barrier();  // A job that has failed would not wait for its write.
    throw Diverged("the run has diverged: after iteration ", engine.state().iteration, ", ", *weight,
                   " holds NaN or infinity. It was not saved, and any earlier checkpoints are intact. Try a lower "
                   "learning rate, or clip the gradients");
  }

  /// Returns false if it cannot. The checkpoints of a run that has diverged would only push out the good ones.
  bool save(EngineBase& engine) {
    wanted_ = false;
    if (!is_fit_to_save(engine)) {
      wants_score_ = false;
      return false;
    }
    engine.fire(detail::kSavingCheckpoint);
    is_saving_ = true;
    engine.fire(kSnapshot);
    return true;
  }

  [[nodiscard]] detail::Manifest manifest_of(EngineBase& engine) const {
    detail::Manifest manifest{.written_by = std::string(version()),
                              .iteration = engine.state().iteration,
                              .epoch = engine.state().epoch,
                              .world_size = world_.size(),
                              .exact_terms = detail::Dispatch::job(world_).exact_terms()};
    if (engine.hooks().fingerprint) manifest.fingerprint = engine.hooks().fingerprint();
    return manifest;
  }

  void take_snapshot(EngineBase& engine) {
    if (!std::exchange(is_saving_, false)) return;  // Another Checkpointer of this engine fired it.
    detail::Manifest manifest = manifest_of(engine);
    if (std::exchange(wants_score_, false) && options_.keep_best) {
      if (const double score = options_.keep_best->score(); std::isfinite(score)) {
        manifest.score = score;
        manifest.lower_is_better = options_.keep_best->lower_is_better;
      } else if (world_.rank() == 0) {
        log::warning("keep_best's score is ", std::isnan(score) ? "NaN" : "infinite", " after iteration ",
                     manifest.iteration, ", so this checkpoint cannot be among the best");
      }
      for (const auto& hook : engine.hooks().detail_on_score) hook(options_.keep_best->detail_source);
    }
    writer_.value().wait();  // So that no two snapshots are in memory at once.
    write(engine, manifest, detail::snapshot_run(engine, world_, differing_objects_));
  }

  void write(const EngineBase& engine, const detail::Manifest& manifest, detail::Snapshot snapshot) {
    if (!manifest.fingerprint.empty()) {
      log::info("At the checkpoint of iteration ", manifest.iteration, ", the weights' fingerprint is ",
                manifest.fingerprint);
    }
    if (second_copy_) second_copy_->start(manifest, snapshot);
    writer_.value().start(manifest, std::move(snapshot));
    last_saved_ = engine.now();
    note_saved(manifest.iteration);
  }

  void note_saved(int64_t iteration) {
    saved_iteration_ = iteration;
    is_step_saved_ = true;
  }

  void finish(EngineBase& engine, bool is_saved) {
    std::string path = writer_.value().finish();
    // A signal since the last iteration must not be swallowed, or the program would go on to its next phase.
    if (!stopping_ && world_.labelled("the Checkpointer's last signals").all_reduce(has_signal(), ReduceOp::Max)) {
      stopping_ = true;
      if (!is_saved) {
        is_saved = save(engine);
        path = writer_.value().finish();
      }
    }
    if (second_copy_) second_copy_->wait();
    signals_.reset();
    has_earlier_signal_ = false;
    if (stopping_) {
      const std::string obstacle = engine.hooks().is_between_steps() ? "has diverged" : "is within a step";
      throw Stopped(concat("Stopped by a signal after iteration ",
                           is_saved ? saved_iteration_ : engine.state().iteration,
                           is_saved ? ", and saved " + quote(path.empty() ? resumed_from_ : path)
                                    : ", and did not save since the run " + obstacle,
                           launch().is_elastic ? "" : ". Pass --resume to go on"));
    }
  }

  CheckpointOptions options_;
  World world_ = World::alone();
  std::shared_ptr<detail::CheckpointFolder> locked_;  ///< On rank 0.
  std::optional<detail::WeightCheck> weights_;
  std::optional<detail::CheckpointWriter> writer_;
  std::optional<detail::SecondCopy> second_copy_;
  std::set<std::string> differing_objects_;
  std::optional<detail::StopSignals> signals_;
  std::optional<StateDict> generators_;
  Seconds last_saved_{0};
  bool has_run_ = false;
  bool wanted_ = false;
  bool wants_score_ = false;
  bool is_saving_ = false;
  bool stopping_ = false;
  bool has_earlier_signal_ = false;  ///< From before an interrupt or an exception.

  std::string resumed_from_;
  int64_t saved_iteration_ = 0;
  bool is_step_saved_ = false;  ///< Whether no optimizer step has passed a boundary since that checkpoint.
  std::optional<detail::Reserve> reserve_;
  std::exception_ptr stop_within_handler_;
  int64_t step_began_after_ = 0;
  int64_t longest_step_ = 1;  ///< In iterations.
};

Checkpointer::Checkpointer(CheckpointOptions options) : keeper_(std::make_shared<Keeper>(std::move(options))) {}

void Checkpointer::attach_to(EngineBase& engine) & {
  keeper_->attach_to(engine);
}

}  // namespace lockstep
