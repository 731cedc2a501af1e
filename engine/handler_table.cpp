#include <lockstep/engine/handler_table.h>

#include <algorithm>

#include <c10/util/ScopeExit.h>

#include <lockstep/engine/state.h>

namespace lockstep::detail {

void HandlerTable::add(const Triggers& triggers, const std::shared_ptr<Handler>& handler) {
  for (const Trigger& trigger : triggers.detail_alternatives) {
    if (trigger.event().detail_id() >= listeners_.size()) listeners_.resize(trigger.event().detail_id() + 1);
    listeners_[trigger.event().detail_id()].push_back(std::make_unique<Listener>(Listener{trigger, handler}));
  }
}

std::vector<std::pair<Event, std::shared_ptr<const Handler>>> HandlerTable::list() const {
  std::vector<std::pair<Event, std::shared_ptr<const Handler>>> all;
  for (const auto& listeners : listeners_) {
    for (const auto& listener : listeners) {
      if (!listener->handler->removed) all.emplace_back(listener->trigger.event(), listener->handler);
    }
  }
  return all;
}

bool HandlerTable::expects_inner_run(const Event& event, const State& state, int64_t count) const {
  if (event.detail_id() >= listeners_.size()) return false;
  return std::ranges::any_of(listeners_[event.detail_id()], [&](const std::unique_ptr<Listener>& listener) {
    const Trigger& trigger = listener->trigger;
    const Handler& handler = *listener->handler;
    if (handler.removed || handler.scope != Scope::EveryRank) return false;
    const bool is_suspect = !handler.has_run || handler.ran_engine_at.has_value();
    if (trigger.detail_is_filtered() && !trigger.detail_has_predicate())
      return is_suspect && trigger.detail_passes(state, count);
    if (event.counter() == Event::Counter::Epoch) return is_suspect;
    // It decides for itself at each iteration, most likely by a fixed period.
    return handler.ran_engine_at && count == 2 * *handler.ran_engine_at - handler.earlier_ran_engine_at;
  });
}

int64_t HandlerTable::advance_counter(const Event& event, const State& state) {
  if (event.counter() == Event::Counter::Iteration) return state.iteration;
  if (event.counter() == Event::Counter::Epoch) return state.epoch;
  const auto found = firings.find(event.name());
  return ++(found != firings.end() ? found->second : firings[std::string(event.name())]);
}

void HandlerTable::run_handlers(const Event& event, EngineBase& engine, const State& state) {
  const int64_t count = advance_counter(event, state);
  if (event.detail_id() >= listeners_.size()) return;

  bool any_removed = false;
  ++firing_depth_;
  const auto leave = c10::make_scope_exit([&] {
    // Only the outermost call may erase, since the others' loops and running handlers are still on the stack.
    if (--firing_depth_ == 0 && any_removed) {
      std::erase_if(listeners_[event.detail_id()], [](const auto& listener) { return listener->handler->removed; });
    }
  });
  for (size_t i = 0, present = listeners_[event.detail_id()].size(); i < present; ++i) {
    const auto& [trigger, handler] = *listeners_[event.detail_id()][i];
    any_removed = any_removed || handler->removed;
    if (handler->removed || (trigger.detail_is_filtered() && !trigger.detail_passes(state, count))) continue;
    std::optional<NarrowScope> scope;
    if (handler->narrowed_within != nullptr)
      scope.emplace(*handler->narrowed_within, handler->scope, handler->description);
    Handler& running = *handler;
    const int64_t earlier_inner_runs = inner_runs;
    observe(observers, {Part::Kind::Handler, &event, &running, count}, running.name, [&] { running.function(engine); });
    running.has_run = true;
    if (inner_runs != earlier_inner_runs)
      running.earlier_ran_engine_at = std::exchange(running.ran_engine_at, count).value_or(0);
  }
}

}  // namespace lockstep::detail
