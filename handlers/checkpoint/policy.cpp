#include <lockstep/handlers/checkpoint/policy.h>

#include <algorithm>
#include <cmath>

#include <lockstep/core/log.h>
#include <lockstep/handlers/checkpoint/ranks.h>

namespace lockstep::detail {

void SavePolicy::attach_to(EngineBase& engine, const World& world) {
  world_ = world;
  const auto want = [this] { request(); };
  if (options_.every_iterations)
    engine.on(Event::IterationCompleted.every(*options_.every_iterations), "Checkpointer", want);
  if (options_.every_epochs) engine.on(Event::EpochCompleted.every(*options_.every_epochs), "Checkpointer", want);
  if (options_.keep_best) engine.on(options_.keep_best->when, "Checkpointer", [this] { due_ = {true, true}; });
  engine.on(Event::IterationCompleted, "Checkpointer", [this](EngineBase& running) {
    if (has_signal()) running.request_save_and_exit();
    if (options_.every && world_.rank() == 0 && running.now() - last_saved_ >= *options_.every) running.request_save();
  });
  engine.on(Event::Interrupt | Event::ExceptionRaised, "Checkpointer", [this] { end_run(/*keeps_signal=*/true); });
  engine.hooks().after_restoring.emplace_back([this](const EngineBase& running) {
    if (!running.detail_is_past_limits()) catch_signals();  // Such a run ends at once, and fires no event.
  });
  engine.hooks().on_continue.emplace_back([this] { catch_signals(); });
}

void SavePolicy::begin_run(const EngineBase& engine, bool goes_on) {
  is_stopping_ = false;
  last_saved_ = engine.now();
  if (!goes_on) due_ = {};
}

void SavePolicy::catch_signals() {
  if (options_.on_signal && !signals_) signals_.emplace(launch_of(world_).is_elastic);
}

std::optional<SavePolicy::Decision> SavePolicy::decide(EngineBase& engine, const EngineHooks::Boundary& boundary) {
  const bool is_end = boundary.after == EngineHooks::Boundary::After::Run;
  is_stopping_ |= boundary.wants_exit;
  due_.saves |= is_stopping_ || boundary.wants_save || (is_end && options_.at_end);
  if (!is_end && !engine.hooks().is_between_steps()) return std::nullopt;
  return std::exchange(due_, {});
}

bool SavePolicy::stops_within(EngineBase& inner, const EngineHooks::Boundary& boundary) {
  if (has_signal()) inner.request_save_and_exit();
  is_stopping_ |= boundary.wants_exit;
  return boundary.wants_exit;
}

bool SavePolicy::is_fit_to_save(EngineBase& engine) const {
  const auto& checks = engine.hooks().is_fit_to_save;
  const bool is_fit = std::ranges::all_of(checks, [](const auto& check) { return check(); });
  return checks.empty() || world_.labelled("the Checkpointer's check for NaN").all_reduce(is_fit, ReduceOp::Min);
}

std::optional<double> SavePolicy::score(EngineBase& engine) const {
  const double value = options_.keep_best.value().score();
  for (const auto& hook : engine.hooks().detail_on_score) hook(options_.keep_best->detail_source);
  if (std::isfinite(value)) return value;
  if (world_.rank() == 0) {
    log::warning("keep_best's score is ", std::isnan(value) ? "NaN" : "infinite", " after iteration ",
                 engine.state().iteration, ", so this checkpoint cannot be among the best");
  }
  return std::nullopt;
}

bool SavePolicy::stops_at_last() {
  if (is_stopping_) return false;
  is_stopping_ = world_.labelled("the Checkpointer's last signals").all_reduce(has_signal(), ReduceOp::Max);
  return is_stopping_;
}

void SavePolicy::end_run(bool keeps_signal) {
  has_earlier_signal_ = keeps_signal && has_signal();
  signals_.reset();
}

}  // namespace lockstep::detail
