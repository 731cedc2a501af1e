#include <lockstep/handlers/checkpointer.h>

#include <algorithm>
#include <cmath>

#include <lockstep/core/log.h>
#include <lockstep/core/version.h>
#include <lockstep/distributed/collectives/dispatch.h>
#include <lockstep/handlers/checkpoint/rank_zero.h>
#include <lockstep/handlers/checkpoint/run_state.h>
#include <lockstep/handlers/checkpoint/saving_event.h>
#include <lockstep/handlers/checkpoint/second_copy.h>
#include <lockstep/handlers/checkpoint/stop_signals.h>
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
    });
    engine.on(Event::ExceptionRaised, "Checkpointer", [this] { has_run_ = false; });  // A retry is a new start.
    engine.on(kSnapshot, "Checkpointer", [this](EngineBase& running) { take_snapshot(running); });
    engine.hooks().before_run.emplace_back(std::bind_front(&Keeper::before_run, this));
    engine.hooks().at_boundary.emplace_back(std::bind_front(&Keeper::at_boundary, this));
  }

 private:
  void before_run(EngineBase& engine) {
    stopping_ = false;
    last_saved_ = engine.now();
    if (std::exchange(has_run_, true)) {
      if (engine.state().iteration > 0) return;
      fail(
          "run() would start this engine again from iteration 0, in a folder that has its checkpoints. To train on, "
          "raise max_epochs or max_iterations");
    }
    detail::check_run_can_be_saved(engine, world_);
    writer_.reset();
    second_copy_.reset();
    std::shared_ptr<const detail::CheckpointFolder> locked;
    const bool resumes_own = !detail::on_rank_zero_for_all(world_, [&] {
                                locked = std::make_shared<detail::CheckpointFolder>(options_.folder);
                                return take_over(*locked) ? "resume" : "";
                              }).empty();
    const detail::CopyClaim claim{options_.resume, launch().attempt > 0 ? launch().job_id : ""};
    const bool resumes = detail::fetch_copies(world_, options_.folder, locked.get(), claim) || resumes_own;

    const auto folder = detail::SharedFolder::probe(world_, options_.folder);
    const detail::CheckpointWriter::Options writing{
        options_.keep_last, options_.keep_best ? options_.keep_best->count : 0, options_.in_background};
    writer_.emplace(world_, folder, locked, writing);
    const bool has_copies = !folder.is_shared && options_.second_copy.value_or(launch().is_elastic);
    const detail::Lineage lineage =
        locked ? detail::Lineage::note_start(options_.folder, has_copies) : detail::Lineage();
    if (has_copies) second_copy_.emplace(world_, folder, lineage, writing);
    if (resumes) resume(engine, folder);
  }

  [[nodiscard]] const detail::LaunchInfo& launch() const { return detail::Dispatch::job(world_).launch(); }

  void resume(EngineBase& engine, const detail::SharedFolder& folder) {
    const std::optional<std::string> newest = detail::newest_whole(world_, folder);
    if (!newest) {
      return log::info("There is no checkpoint in ", quote(options_.folder.string()),
                       " to resume from, so starting from the beginning");
    }
    const detail::CheckpointReader checkpoint(world_, folder.path / *newest, folder.is_shared);
    generators_ = detail::restore_run(engine, world_, checkpoint, options_.strict);
    log::info("Resuming from ", quote(checkpoint.path().string()), ", after iteration ", engine.state().iteration);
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
  [[nodiscard]] bool take_over(const detail::CheckpointFolder& folder) const {
    const std::string& job_id = launch().job_id;
    const bool resumes = options_.resume || (launch().attempt > 0 && !job_id.empty() &&
                                             detail::CheckpointFolder::owner_of(folder.path()) == job_id);
    if (!resumes && !detail::list_checkpoints(options_.folder).empty()) {
      folder.set_owner("");  // torchrun gives many jobs one id, and a restart of this one must be refused too.
      fail(quote(options_.folder.string()),
           " holds checkpoints of an earlier run. Pass --resume to go on from the newest, or choose another folder, or "
           "remove that one to start afresh");
    }
    folder.set_owner(job_id);
    return resumes;
  }

  /// Signals and clocks differ between ranks, so they go through the engine's exchange.
  void watch(EngineBase& engine) {
    catch_signals();  // Again, for a run that goes on after an interrupt.
    if (has_signal()) engine.request_save_and_exit();
    if (options_.every && world_.rank() == 0 && engine.now() - last_saved_ >= *options_.every) request(engine);
  }

  void catch_signals() {
    if (options_.on_signal && !signals_) signals_.emplace(launch().is_elastic);
  }

  [[nodiscard]] bool has_signal() const { return has_earlier_signal_ || (signals_ && detail::StopSignals::received()); }

  void at_boundary(EngineBase& engine, const EngineHooks::Boundary& boundary) {
    if (boundary.after == After::Start) {
      // Only now, since the run that was saved had its Started handlers behind it.
      if (const auto saved = std::exchange(generators_, std::nullopt))
        detail::restore_generators(*saved, world_, engine.state().iteration);
      catch_signals();
    }
    const bool is_end = boundary.after == After::Run;
    stopping_ = stopping_ || boundary.wants_exit;
    wanted_ = wanted_ || stopping_ || boundary.wants_save || (is_end && options_.at_end);

    if (!is_end && !engine.hooks().is_between_steps()) return;
    const bool is_saved = wanted_ && save(engine);
    if (is_end || stopping_) finish(engine, is_saved);
  }

  bool is_fit_to_save(EngineBase& engine) const {
    if (!engine.hooks().is_between_steps()) {
      if (world_.rank() == 0)
        log::warning(
            "the run has ended within an optimizer's step, whose gradients no checkpoint holds, so it is not saved");
      return false;
    }
    const auto& checks = engine.hooks().is_fit_to_save;
    if (checks.empty()) return true;
    const bool is_fit = std::ranges::all_of(checks, [](const auto& check) { return check(); });
    return world_.labelled("the Checkpointer's check for NaN").all_reduce(is_fit, ReduceOp::Min);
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

  void take_snapshot(EngineBase& engine) {
    if (!std::exchange(is_saving_, false)) return;  // Another Checkpointer of this engine fired it.
    detail::Manifest manifest{.written_by = std::string(version()),
                              .iteration = engine.state().iteration,
                              .epoch = engine.state().epoch,
                              .world_size = world_.size(),
                              .exact_terms = detail::Dispatch::job(world_).exact_terms()};
    if (engine.hooks().fingerprint) {
      manifest.fingerprint = engine.hooks().fingerprint();
      log::info("At the checkpoint of iteration ", manifest.iteration, ", the weights' fingerprint is ",
                manifest.fingerprint);
    }
    if (std::exchange(wants_score_, false) && options_.keep_best) {
      if (const double score = options_.keep_best->score(); std::isfinite(score)) {
        manifest.score = score;
        manifest.lower_is_better = options_.keep_best->lower_is_better;
      } else if (world_.rank() == 0) {
        log::warning("keep_best's score is ", std::isnan(score) ? "NaN" : "infinite", " after iteration ",
                     manifest.iteration, ", so this checkpoint cannot be among the best");
      }
    }
    writer_.value().wait();  // So that no two snapshots are in memory at once.
    detail::Snapshot snapshot = detail::snapshot_run(engine, world_, differing_objects_);
    if (second_copy_) second_copy_->start(manifest, snapshot);
    writer_.value().start(manifest, std::move(snapshot));
    last_saved_ = engine.now();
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
      throw Stopped(concat("Stopped by a signal after iteration ", engine.state().iteration,
                           is_saved ? ", and saved " + quote(path) : ", and did not save since the run " + obstacle,
                           launch().is_elastic ? "" : ". Pass --resume to go on"));
    }
  }

  CheckpointOptions options_;
  World world_ = World::alone();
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
};

Checkpointer::Checkpointer(CheckpointOptions options) : keeper_(std::make_shared<Keeper>(std::move(options))) {}

void Checkpointer::attach_to(EngineBase& engine) & {
  keeper_->attach_to(engine);
}

}  // namespace lockstep
