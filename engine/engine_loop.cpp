// EngineBase's loop: one compiled copy serves every batch and output type.

#include <algorithm>

#include <c10/util/ScopeExit.h>

#include <lockstep/core/log.h>
#include <lockstep/distributed/collectives/dispatch.h>
#include <lockstep/engine/diverged.h>
#include <lockstep/engine/engine_base.h>

namespace lockstep {

using After = EngineHooks::Boundary::After;
using detail::fail;

namespace {

/// This thread's engines that are in a run, from the outermost.
thread_local std::vector<EngineBase*> running_engines;

/// Those on the same ranks within whose runs `inner` runs.
std::vector<EngineBase*> engines_around(const EngineBase& inner) {
  const auto group_of = [](const EngineBase& engine) {
    return engine.world() ? &detail::Dispatch::group(*engine.world()) : nullptr;
  };
  std::vector<EngineBase*> around;
  for (EngineBase* outer : running_engines) {
    if (outer != &inner && group_of(*outer) == group_of(inner)) around.push_back(outer);
  }
  return around;
}

}  // namespace

void EngineBase::run_source(std::unique_ptr<detail::Source> source, const void* data, const RunOptions& options) {
  if (running_) fail("run() was called on an engine that is already running. Use a second engine");
  for (const auto& [name, value] :
       {std::pair("max_epochs", options.max_epochs), std::pair("max_iterations", options.max_iterations),
        std::pair("epoch_length", options.epoch_length)}) {
    if (value && *value < 1) fail(name, " must be 1 or more, not ", *value);
  }
  if (takes_pieces_) division_ = detail::Division::of(world_.value(), source->division());
  source = division_->divide(std::move(source));
  if (source->is_stream() && data != nullptr && std::ranges::count(running_engines, data, &EngineBase::last_data_) > 0)
    fail("another engine is running over this stream, and would lose its place. Give each engine a stream of its own");
  running_ = true;
  for (EngineBase* outer : engines_around(*this)) ++outer->handlers_.inner_runs;
  running_engines.push_back(this);
  const auto stop = c10::make_scope_exit([&] {
    running_engines.pop_back();
    running_ = false;
    for (const auto& hook : hooks_.after_run) hook();
  });
  try {
    const bool in_place = history_ == History::Interrupted;
    prepare_run(std::move(source), data, options);
    if (history_ == History::Loaded && detail_is_past_limits()) {
      feed_.disconnect();  // An earlier stage of the program, which the saved run had behind it.
      return;
    }
    agree_on_epoch_length(options);
    if (history_ == History::Loaded) feed_.open();  // Skipping may draw random numbers, so it precedes their restoring.
    run_loop(!in_place);
  } catch (const Stopped&) {
    history_ = History::Ended;
    feed_.disconnect();
    fire(Event::Interrupt);
    for (const auto& hook : hooks_.on_stop) hook();
    throw;
  } catch (...) {
    history_ = History::None;
    feed_.abandon();
    report_exception();
    throw;
  }
}

void EngineBase::prepare_run(std::unique_ptr<detail::Source> source, const void* data, const RunOptions& options) {
  const bool in_place = history_ == History::Interrupted;
  const bool is_same_object = data != nullptr && data == last_data_;
  last_data_ = data;
  source->is_tracked = tracked_objects_.contains(data);
  if (!in_place || !is_same_object || !feed_.is_connected())
    feed_.connect(std::move(source), world_, peers_, is_same_object);
  requests_ = 0;
  const auto [device, clock] = detail_timepiece();
  fetch_timer_ = step_timer_ = DeferredTimer(device, clock);

  // As in Ignite, an ended run goes on if its limits, or the new ones, leave room. Otherwise a new one starts.
  const bool has_limits = options.max_epochs || options.max_iterations;
  if (has_limits) set_limits(options);
  if (history_ == History::None || (history_ == History::Ended && (repeats_runs_ || !has_room_to_go_on(options)))) {
    *state_ = State();
    handlers_.firings.clear();
    feed_.restart(repeats_runs_ || history_ == History::None);
    phase_ = Phase::BetweenEpochs;
    history_ = History::None;
    unreported_samples_ = 0;
    relearn_epoch_length_ = false;
  }
  if (has_limits || (!state_->max_epochs && !state_->max_iterations)) set_limits(options);

  if (in_place) {
    for (const auto& hook : hooks_.on_continue) hook();
  } else {
    check_ranks_agree(options);
    for (const auto& hook : hooks_.before_run) hook(*this);
    for (const auto& hook : hooks_.after_restoring) hook(*this);
  }
  state_->resumed = history_ != History::None;
}

void EngineBase::set_limits(const RunOptions& options) {
  state_->max_epochs = options.max_iterations ? options.max_epochs : options.max_epochs.value_or(1);
  state_->max_iterations = options.max_iterations;
}

void EngineBase::agree_on_epoch_length(const RunOptions& options) {
  const bool data_changed = feed_.check_same_data();
  const bool between_epochs = phase_ == Phase::BetweenEpochs;
  std::optional<int64_t>& length = state_->epoch_length;
  if (!between_epochs && options.epoch_length && length && options.epoch_length != length) {
    fail("epoch_length is ", *options.epoch_length, ", but the run stopped within an epoch of ", *length,
         " iterations");
  }
  if (options.epoch_length) {
    length = options.epoch_length;
    relearn_epoch_length_ = false;
  } else if (data_changed && !between_epochs) {
    relearn_epoch_length_ = true;  // The old data ended with this epoch, which has yet to complete.
  } else if (!length || data_changed) {
    length = feed_.length();
  }
}

bool EngineBase::detail_is_past_limits() const {
  return state_->iteration > state_->max_iterations.value_or(INT64_MAX) ||
         state_->epoch > state_->max_epochs.value_or(INT64_MAX);
}

bool EngineBase::has_met_limits() const {
  return (state_->max_iterations && state_->iteration >= *state_->max_iterations) ||
         (state_->max_epochs && state_->epoch >= *state_->max_epochs);
}

/// The last epoch counts as met from its start. Its rest is left to do only for a run on the same data.
bool EngineBase::has_room_to_go_on(const RunOptions& options) const {
  return !has_met_limits() ||
         (phase_ != Phase::BetweenEpochs && state_->epoch == state_->max_epochs &&
          state_->iteration < state_->max_iterations.value_or(INT64_MAX) && feed_.has_same_data() &&
          (!options.epoch_length || options.epoch_length == state_->epoch_length));
}

void EngineBase::run_loop(bool fire_started) {
  const Seconds start = now();
  Outcome outcome = Outcome::Going;
  if (fire_started) {
    fire(Event::Started);
    const unsigned requests = agree();
    requests_ = requests & detail::kTerminateEpoch;  // It is for the first epoch.
    pass_boundary(After::Start, requests);
    outcome = outcome_of(requests);
  }
  while (outcome == Outcome::Going && (phase_ != Phase::BetweenEpochs || !has_met_limits())) outcome = run_epoch();

  // What the program does next, such as saving the model, must not see the results of collectives that were aborted.
  if (world_) detail::Dispatch::group(*world_).await(world_->device());
  if (outcome == Outcome::Interrupted) {
    history_ = History::Interrupted;
    if (feed_.is_stream()) feed_.disconnect();  // The program may destroy it, and go on with another.
    fire(Event::Interrupt);
    return;
  }
  feed_.disconnect();
  for (const auto& hook : hooks_.detail_before_ending) hook(*this, Event::Completed);
  if (outcome == Outcome::Terminated) fire(Event::Terminate);
  state_->times.run = now() - start;
  fire(Event::Completed);
  history_ = History::Ended;
  pass_boundary(After::Run, agree());
}

EngineBase::Outcome EngineBase::run_epoch() {
  const Seconds start = now();
  if (phase_ == Phase::BetweenEpochs) {
    if (std::exchange(relearn_epoch_length_, false)) state_->epoch_length = feed_.length();
    ++state_->epoch;
    state_->iteration_in_epoch = 0;
    phase_ = Phase::InEpoch;
    fire(Event::EpochStarted);
    const unsigned requests = agree_within_epoch();
    requests_ = requests & (detail::kSave | detail::kSaveAndExit);  // They wait for the next boundary.
    if (const Outcome outcome = outcome_of(requests); outcome != Outcome::Going) return outcome;
  }
  const Outcome outcome_of_iterations = run_iterations();
  if (times_iterations_) {
    const Seconds queued = now();
    add_times(/*wait=*/true);
    if (step_timer_.uses_device_events()) state_->times.iterations += now() - queued;
  }
  if (outcome_of_iterations != Outcome::Going) return outcome_of_iterations;

  for (const auto& hook : hooks_.detail_before_ending) hook(*this, Event::EpochCompleted);
  if (phase_ == Phase::EpochCutShort) {
    fire(Event::TerminateSingleEpoch);
    feed_.start_next_pass();
  }
  phase_ = Phase::BetweenEpochs;
  state_->times.epoch = now() - start;
  fire(Event::EpochCompleted);
  const unsigned requests = agree();
  pass_boundary(After::Epoch, requests);
  return outcome_of(requests);
}

EngineBase::Outcome EngineBase::run_iterations() {
  State& state = *state_;
  while (phase_ == Phase::InEpoch && state.iteration_in_epoch < state.epoch_length.value_or(INT64_MAX)) {
    if (state.iteration >= state.max_iterations.value_or(INT64_MAX)) return Outcome::Terminated;
    const bool timed = times_iterations_;
    const Seconds start = timed ? now() : Seconds(0);
    if (!run_iteration(timed)) break;
    const unsigned requests = agree_within_epoch();
    if (timed) state.times.iterations += now() - start;
    pass_boundary(After::Iteration, requests);
    if (const Outcome outcome = outcome_of(requests); outcome != Outcome::Going) return outcome;
  }
  return Outcome::Going;
}

/// Returns false if there was no batch, since the data has ended the epoch.
bool EngineBase::run_iteration(bool timed) {
  using Kind = detail::Part::Kind;
  if (timed) fetch_timer_.start();
  clear_batch();
  state_->detail_pieces.detail_batches.clear();
  state_->detail_pieces.detail_rounds.clear();
  fire(Event::GetBatchStarted);
  bool has_batch = false;
  detail::observe(handlers_.observers, {Kind::Fetch}, "fetch", [&] { has_batch = fetch(); });
  if (!has_batch) {
    fetch_timer_.cancel();
    return false;
  }
  if (timed) fetch_timer_.stop();
  clear_output();
  fire(Event::GetBatchCompleted);

  ++state_->iteration;
  ++state_->iteration_in_epoch;
  fire(Event::IterationStarted);
  if (timed) step_timer_.start();
  detail::observe(handlers_.observers, {Kind::Step}, "step", [&] { unreported_samples_ += step(); });
  if (timed) {
    step_timer_.stop();
    add_times(/*wait=*/false);
  }
  fire(Event::IterationCompleted);
  return true;
}

void EngineBase::add_times(bool wait) {
  using Milliseconds = std::chrono::duration<double, std::milli>;
  Times& times = state_->times;
  for (const double took : wait ? fetch_timer_.take_all() : fetch_timer_.take_finished())
    times.fetch += Milliseconds(took);
  for (const double took : wait ? step_timer_.take_all() : step_timer_.take_finished()) {
    times.step += Milliseconds(took);
    ++times.steps;
  }
}

/// Returns false if the data ends an epoch of unknown length.
bool EngineBase::fetch() {
  while (!feed_.fetch(*state_)) {
    if (!state_->epoch_length && state_->iteration_in_epoch > 0) {
      if (!feed_.is_stream()) state_->epoch_length = state_->iteration_in_epoch;
      return false;
    }
    fire(Event::DataExhausted);
    feed_.start_next_pass();
  }
  return true;
}

/// The one exchange of an iteration. Returns the requests of all ranks.
unsigned EngineBase::agree() {
  struct Report {
    int64_t samples;
    uint64_t requests;

    void take_in(const Report& higher) {
      samples += higher.samples;
      requests |= higher.requests;
    }
  };
  Report total{std::exchange(unreported_samples_, 0), std::exchange(requests_, 0)};
  if (peers_) {
    const auto work = [&](detail::Group& group, const detail::Call& call) {
      group.checked_call(call, detail::merging(total), [](detail::Collectives& /*ranks*/) {});
    };
    detail::Dispatch::run(*peers_,
                          detail::Plan{detail::Call{.label = detail::Label("the engine's agreement on stops")}, work});
  }
  state_->samples += total.samples;
  return static_cast<unsigned>(total.requests);
}

unsigned EngineBase::agree_within_epoch() {
  const unsigned requests = agree();
  if ((requests & detail::kTerminateEpoch) != 0) phase_ = Phase::EpochCutShort;
  return requests;
}

void EngineBase::pass_boundary(After after, unsigned requests) {
  const EngineHooks::Boundary boundary{after, (requests & detail::kSave) != 0, (requests & detail::kSaveAndExit) != 0,
                                       (requests & detail::kReserve) != 0};
  // These two wait, since the later hooks have their own state to save, or a write to finish.
  std::exception_ptr divergence;
  std::exception_ptr stop;
  const auto call = [&](const auto& hook, auto&... engines) {
    try {
      hook(engines..., boundary);
    } catch (const Diverged&) {
      if (!divergence) divergence = std::current_exception();
    } catch (const Stopped&) {
      stop = std::current_exception();
    }
  };
  for (const auto& hook : hooks_.at_boundary) call(hook, *this);
  for (EngineBase* outer : engines_around(*this)) {
    for (const auto& hook : outer->hooks_.detail_at_inner_boundary) call(hook, *outer, *this);
  }
  if (divergence) std::rethrow_exception(divergence);
  if (stop) std::rethrow_exception(stop);
}

EngineBase::Outcome EngineBase::outcome_of(unsigned requests) {
  if ((requests & detail::kTerminate) != 0) return Outcome::Terminated;
  return (requests & detail::kInterrupt) != 0 ? Outcome::Interrupted : Outcome::Going;
}

void EngineBase::report_exception() {
  state_->exception = std::current_exception();
  try {
    // The other ranks may not have thrown, so they would not join a collective.
    std::optional<detail::NarrowScope> scope;
    if (world_) scope.emplace(detail::Dispatch::group(*world_), Scope::RankZero, "an ExceptionRaised handler");
    fire(Event::ExceptionRaised);
  } catch (...) {
    log::warning("an ExceptionRaised handler threw too: ", detail::message_of());
  }
  state_->exception = nullptr;
}

}  // namespace lockstep
