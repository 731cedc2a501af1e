#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <lockstep/distributed/scope.h>
#include <lockstep/engine/event.h>
#include <lockstep/engine/observer.h>

namespace lockstep {

class EngineBase;

/// Where a handler runs and what messages call it: `on_rank_zero`, `"plot"` or `{on_rank_zero, "plot"}`.
struct HandlerOptions {
  // NOLINTBEGIN(google-explicit-constructor)
  HandlerOptions(Scope where = Scope::EveryRank, std::string called = "") : scope(where), name(std::move(called)) {}
  HandlerOptions(std::string called) : name(std::move(called)) {}
  HandlerOptions(const char* called) : name(called) {}
  // NOLINTEND(google-explicit-constructor)

  Scope scope = Scope::EveryRank;
  std::string name;  ///< By default, the file and line that added it.
};

namespace detail {

struct Handler {
  std::function<void(EngineBase&)> function;
  Scope scope;
  std::string name;
  std::string description;
  const Group* narrowed_within = nullptr;  ///< Null if every rank runs it.
  bool removed = false;

  bool has_run = false;

  // Its event's count when it last ran another engine, and the time before.
  std::optional<int64_t> ran_engine_at = {};
  int64_t earlier_ran_engine_at = 0;
};

/// An engine's handlers, by event. Handlers may be added and removed while others run.
class HandlerTable {
 public:
  void add(const Triggers& triggers, const std::shared_ptr<Handler>& handler);

  /// Runs the handlers that the event had when it fired, in the order in which they were added.
  void fire(const Event& event, EngineBase& engine, const State& state) {
    if (event.counter() == Event::Counter::Firings ||
        (event.detail_id() < listeners_.size() && !listeners_[event.detail_id()].empty())) {
      run_handlers(event, engine, state);
    }
  }

  /// Each handler with each of its events, by event and then in the order in which they run.
  [[nodiscard]] std::vector<std::pair<Event, std::shared_ptr<const Handler>>> list() const;

  /// Whether a handler may well run another engine when `event` next has that count, as far as its filter and its past
  /// tell. It calls no predicate.
  [[nodiscard]] bool expects_inner_run(const Event& event, const State& state, int64_t count) const;

  std::vector<Observer*> observers;

  /// How many runs of other engines on the same ranks have begun within this one's.
  int64_t inner_runs = 0;

  /// The counters of the events that count their own firings, by name.
  std::map<std::string, int64_t, std::less<>> firings;

 private:
  struct Listener {
    Trigger trigger;
    std::shared_ptr<Handler> handler;
  };

  void run_handlers(const Event& event, EngineBase& engine, const State& state);
  int64_t advance_counter(const Event& event, const State& state);

  std::vector<std::vector<std::unique_ptr<Listener>>> listeners_;
  int firing_depth_ = 0;
};

}  // namespace detail

/// Refers to a handler that `Engine::on` added. Dropping the handle leaves the handler in place.
class HandlerHandle {
 public:
  HandlerHandle() = default;
  explicit HandlerHandle(const std::shared_ptr<detail::Handler>& handler) : handler_(handler) {}

  /// The handler never runs again, from this moment on. It may remove itself.
  void remove() const {
    if (const auto handler = handler_.lock()) handler->removed = true;
  }

 private:
  std::weak_ptr<detail::Handler> handler_;
};

}  // namespace lockstep
