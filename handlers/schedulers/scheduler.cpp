#include <lockstep/handlers/schedulers/scheduler.h>

#include <lockstep/handlers/schedulers/discriminative.h>
#include <lockstep/handlers/schedulers/step_event.h>

namespace lockstep {

using detail::concat;
using detail::fail;

Scheduler::Scheduler(Schedule schedule, const SchedulerOptions& options)
    : schedules_{std::move(schedule)},
      options_(options),
      target_(options.optimizer, options.option, options.group, options.history) {
  static_cast<void>(detail::discriminative_divisor(options.discriminative_factor, 0));
}

Scheduler Scheduler::per_group(std::vector<Schedule> schedules, const SchedulerOptions& options) {
  if (options.group) fail("a Scheduler with a schedule for each group takes no 'group'");
  Scheduler scheduler(0.0, options);
  scheduler.schedules_ = std::move(schedules);
  scheduler.is_per_group_ = true;
  return scheduler;
}

void Scheduler::attach_to(EngineBase& engine) & {
  target_.bind(engine);
  if (is_per_group_ && schedules_.size() != target_.size())
    fail("the Scheduler has ", schedules_.size(), " schedules for the optimizer's ", target_.size(), " groups");

  engine.on(Event::Started, "Scheduler", [this](EngineBase& running) {
    if (running.state().resumed) return;
    steps_ = 0;
    is_applied_ = false;
  });
  engine.on(Event::EpochStarted | Event::GetBatchCompleted, "Scheduler", [this](EngineBase& running) {
    if (!std::exchange(is_applied_, true)) apply(running.state());
  });
  const Trigger advance = options_.advance ? *options_.advance : detail::step_event(engine, "Scheduler", "advance");
  engine.on(advance, "Scheduler", [this] {
    ++steps_;
    is_applied_ = false;
  });
}

void Scheduler::follow_changes() {
  const std::vector<double> present = target_.read();
  for (size_t index = 0; index < present.size(); ++index) {
    if (index == bases_.size()) {
      bases_.push_back(present[index]);
    } else if (written_[index] != 0) {
      bases_[index] *= present[index] / written_[index];
    } else if (present[index] != 0) {  // Such as another scheduler's warm-up, which began at 0.
      bases_[index] = present[index];
    }
  }
}

void Scheduler::apply(State& state) {
  if (options_.relative) follow_changes();
  std::vector<double> values(target_.size());
  for (size_t index = 0; index < values.size(); ++index) {
    values[index] = schedules_.at(is_per_group_ ? index : 0)(steps_) * (options_.relative ? bases_[index] : 1) /
                    detail::discriminative_divisor(options_.discriminative_factor, target_.group(index));
  }
  target_.write(values, state);
  if (options_.relative) written_ = target_.read();
}

StateDict Scheduler::state_dict() const {
  StateDict state;
  state.set("steps", steps_);
  state.set("applied", is_applied_);
  for (size_t index = 0; index < written_.size(); ++index) {
    state.set(concat("base.", index), bases_[index]);
    state.set(concat("written.", index), written_[index]);
  }
  return state;
}

void Scheduler::load_state_dict(const StateDict& state) {
  steps_ = state.get<int64_t>("steps");
  is_applied_ = state.get<bool>("applied");
  bases_.clear();
  written_.clear();
  for (size_t index = 0; state.contains(concat("base.", index)); ++index) {
    bases_.push_back(state.get<double>(concat("base.", index)));
    written_.push_back(state.get<double>(concat("written.", index)));
  }
}

}  // namespace lockstep
