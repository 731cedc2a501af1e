#include <lockstep/handlers/control/time_limit.h>

#include <lockstep/core/log.h>

namespace lockstep {

TimeLimit::TimeLimit(Seconds limit, const TimeLimitOptions& options) : limit_(limit), options_(options) {
  if (!(limit > Seconds(0))) detail::fail("a time limit must be more than 0 seconds, not ", limit.count());
}

void TimeLimit::attach_to(EngineBase& engine) & {
  const HandlerOptions handler(on_rank_zero, "TimeLimit");
  engine.on(Event::Started, handler, [this](EngineBase& running) {
    if (options_.per_call || !running.state().resumed) used_ = Seconds(0);
    counted_until_ = running.now();
    stop_if_due(running);
  });
  engine.on(Event::IterationCompleted | Event::EpochCompleted, handler, [this](EngineBase& running) {
    count_time(running);
    stop_if_due(running);
  });
  engine.on(Event::Interrupt | Event::Completed, handler, [this](EngineBase& running) {
    count_time(running);
    counted_until_.reset();
  });
  // A run that goes on after an interrupt fires no Started.
  engine.on(Event::GetBatchStarted, handler, [this](EngineBase& running) {
    if (counted_until_) return;
    if (options_.per_call) used_ = Seconds(0);
    counted_until_ = running.now();
  });
}

void TimeLimit::count_time(const EngineBase& engine) {
  if (!counted_until_) return;
  const Seconds now = engine.now();
  used_ += now - std::exchange(*counted_until_, now);
}

void TimeLimit::stop_if_due(EngineBase& engine) const {
  // Stopping within a step would cut it short, and a resumed run would differ from an uninterrupted one.
  if (used_ < limit_ || !engine.hooks().is_between_steps()) return;
  log::info("Stopping after iteration ", engine.state().iteration, ": the time limit of ", limit_.count(), " s is up");
  engine.terminate();
}

StateDict TimeLimit::state_dict() const {
  StateDict state;
  state.set("seconds", used_.count());
  return state;
}

void TimeLimit::load_state_dict(const StateDict& state) {
  used_ = Seconds(state.get<double>("seconds"));
}

}  // namespace lockstep
