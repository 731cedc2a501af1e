#include <lockstep/handlers/schedulers/scheduler.h>

#include <algorithm>

#include <lockstep/handlers/schedulers/discriminative.h>
#include <lockstep/handlers/schedulers/step_event.h>

namespace lockstep {

using detail::concat;
using detail::fail;

namespace {

void save_by_group(StateDict& state, const char* name, const std::vector<double>& values) {
  for (size_t index = 0; index < values.size(); ++index) state.set(concat(name, '.', index), values[index]);
}

std::vector<double> load_by_group(const StateDict& state, const char* name) {
  std::vector<double> values;
  while (state.contains(concat(name, '.', values.size())))
    values.push_back(state.get<double>(concat(name, '.', values.size())));
  return values;
}

}  // namespace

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
  if (!options_.relative) {
    refuse_rivals(engine);
    keep_proportions_across_resumes(engine);
  }

  engine.on(Event::Started, "Scheduler", [this](EngineBase& running) {
    if (running.state().resumed) return;
    steps_ = 0;
    is_applied_ = false;
  });
  engine.on(Event::EpochStarted | Event::GetBatchCompleted, "Scheduler", [this](EngineBase& running) {
    if (!std::exchange(is_outdated_, false) && is_applied_) return;
    const std::vector<double> values = apply(team_in(running));
    if (!std::exchange(is_applied_, true)) target_.record(values, running.state());
  });
  const Trigger advance = options_.advance ? *options_.advance : detail::step_event(engine, "Scheduler", "advance");
  engine.on(advance, "Scheduler", [this] {
    ++steps_;
    is_applied_ = false;
  });
}

Scheduler::Team Scheduler::team_in(const EngineBase& engine) {
  Team team = engine.attached_handlers<Scheduler>();
  std::erase_if(team, [this](const Scheduler* other) { return !target_.is_akin_to(other->target_); });
  if (std::ranges::count(team, this) == 0) team.push_back(this);
  return team;
}

/// That of the group alone goes before that of all groups, and that of a later stage before an earlier one's.
const Scheduler* Scheduler::leader_of(const Team& team, size_t group) {
  const Scheduler* leader = nullptr;
  for (const Scheduler* member : team) {
    if (member->options_.relative || !member->target_.index_of(group)) continue;
    if (leader == nullptr || member->options_.group || !leader->options_.group) leader = member;
  }
  return leader;
}

void Scheduler::refuse_rivals(const EngineBase& engine) {
  if (engine.state().iteration > 0) return;  // It takes over, for a later stage.
  for (const Scheduler* other : team_in(engine)) {
    if (other == this || other->options_.relative || other->options_.group != options_.group) continue;
    fail("two Schedulers set ", quote(options_.option),
         " of the same groups, so one would have no effect. A schedule "
         "that attach_defaults is given counts as one. Leave one out, make it 'relative', give it a 'group', or join "
         "their schedules with then_at");
  }
}

/// They are those of the program's own values, so they are read before a checkpoint replaces those.
void Scheduler::keep_proportions_across_resumes(EngineBase& engine) {
  EngineHooks& hooks = engine.hooks();
  hooks.before_run.emplace(hooks.before_run.begin(), [this](const EngineBase& running) {
    if (bases_.empty()) read_bases(team_in(running));
  });
  hooks.after_restoring.emplace_back([this](const EngineBase& /*running*/) {
    // An optimizer that is not tracked has its first values, which would look like a change.
    loaded_.resize(std::min(loaded_.size(), target_.size()));
    target_.write(std::exchange(loaded_, {}));
    if (!written_.empty()) return;
    written_ = target_.read();
    bases_.resize(written_.size(), reference_.value_or(1));
    is_outdated_ = is_applied_;
  });
}

void Scheduler::read_bases(const Team& team) {
  bases_ = target_.read();
  const bool is_amount = options_.option == "lr" || options_.option == "weight_decay";
  if (is_amount && !is_per_group_ && !options_.group && options_.discriminative_factor == 1) reference_ = 1;
  choose_reference(team);
}

/// Only the proportions of the bases then count, if even those do.
void Scheduler::choose_reference(const Team& team) {
  double largest = 0;
  for (size_t index = 0; reference_ && index < bases_.size(); ++index) {
    if (leader_of(team, target_.group(index)) == this) largest = std::max(largest, bases_[index]);
  }
  reference_ = largest > 0 ? std::optional(largest) : std::nullopt;
  if (!reference_) std::ranges::fill(bases_, 1);
}

void Scheduler::follow_changes() {
  const std::vector<double> present = target_.read();
  if (written_.empty()) written_ = present;
  for (size_t index = 0; index < present.size(); ++index) {
    if (index == bases_.size()) {
      bases_.push_back(options_.relative || reference_ ? present[index] : 1);
    } else if (written_[index] != 0) {
      bases_[index] *= present[index] / written_[index];
    } else if (present[index] != 0 && options_.relative) {  // Such as another scheduler's warm-up, which began at 0.
      bases_[index] = present[index];
    } else if (present[index] != 0 && scheduled(index) != 0) {  // A group that was held at 0 is to learn.
      bases_[index] = present[index] / scheduled(index) * reference_.value_or(1);
    }
  }
  written_ = present;
}

double Scheduler::scheduled(size_t index) const {
  return schedules_.at(is_per_group_ ? index : 0)(steps_) /
         detail::discriminative_divisor(options_.discriminative_factor, target_.group(index));
}

double Scheduler::value_of(const Team& team, size_t index) const {
  const size_t group = target_.group(index);
  const Scheduler* leader = leader_of(team, group);
  if (leader == nullptr) return scheduled(index) * bases_[index];
  const size_t place = leader->target_.index_of(group).value_or(0);
  double value = leader->scheduled(place) * (leader->bases_[place] / leader->reference_.value_or(1));
  for (const Scheduler* member : team) {
    const std::optional<size_t> own = member->target_.index_of(group);
    if (member->options_.relative && own) value *= member->scheduled(*own);
  }
  return value;
}

std::vector<double> Scheduler::apply(const Team& team) {
  if (options_.relative) follow_changes();
  for (Scheduler* member : team) {
    if (member->options_.relative) continue;
    if (member->bases_.empty()) member->read_bases(team);  // It was attached during the run.
    member->follow_changes();
    if (member->steps_ == 0 && !member->is_applied_) member->choose_reference(team);
  }
  std::vector<double> values(target_.size());
  for (size_t index = 0; index < values.size(); ++index) values[index] = value_of(team, index);
  target_.write(values);
  for (Scheduler* member : team) {
    if (member == this || !member->options_.relative) member->written_ = member->target_.read();
  }
  return values;
}

StateDict Scheduler::state_dict() const {
  StateDict state;
  state.set("steps", steps_);
  state.set("applied", is_applied_);
  if (written_.empty()) return state;
  save_by_group(state, "base", bases_);
  save_by_group(state, "written", written_);
  if (!options_.relative) save_by_group(state, "value", target_.read());
  if (reference_) state.set("reference", *reference_);
  return state;
}

void Scheduler::load_state_dict(const StateDict& state) {
  steps_ = state.get<int64_t>("steps");
  is_applied_ = state.get<bool>("applied");
  loaded_ = load_by_group(state, "value");
  written_.clear();
  if (!options_.relative && loaded_.empty()) return;  // Release 0.1.0 kept no bases, so the program's own stay.
  bases_ = load_by_group(state, "base");
  written_ = load_by_group(state, "written");
  reference_ = state.contains("reference") ? std::optional(state.get<double>("reference")) : std::nullopt;
}

}  // namespace lockstep
