#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep {

class Trigger;
struct State;

/// Something that happens in an engine's run, to which handlers attach.
class Event {
 public:
  /// What an event's filters count.
  enum class Counter : uint8_t {
    Iteration,  ///< `State::iteration`. It has not yet moved on at GetBatchStarted and GetBatchCompleted.
    Epoch,      ///< `State::epoch`.
    Firings,    ///< How often this event has fired in the run, this time included.
  };

  /// A filter's test of the state, and of the counter's value.
  using Predicate = std::function<bool(const State&, int64_t count)>;

  /// An event of the user's own, for `Engine::fire`. Events of one name are the same event. The built-in names are
  /// refused.
  explicit Event(std::string_view name, Counter counter = Counter::Firings);

  // NOLINTBEGIN(readability-identifier-naming): they read as enumerators
  static const Event Started, EpochStarted, GetBatchStarted, GetBatchCompleted, IterationStarted, IterationCompleted,
      EpochCompleted, Completed, DataExhausted, Terminate, TerminateSingleEpoch, Interrupt, ExceptionRaised;
  // NOLINTEND(readability-identifier-naming)

  // See Trigger.
  [[nodiscard]] Trigger every(int64_t period) const;
  [[nodiscard]] Trigger once(int64_t count) const;
  [[nodiscard]] Trigger once(std::vector<int64_t> counts) const;
  [[nodiscard]] Trigger before(int64_t count) const;
  [[nodiscard]] Trigger after(int64_t count) const;
  [[nodiscard]] Trigger when(Predicate predicate) const;

  [[nodiscard]] constexpr size_t detail_id() const { return id_; }
  [[nodiscard]] constexpr std::string_view name() const { return name_; }
  [[nodiscard]] constexpr Counter counter() const { return counter_; }
  constexpr bool operator==(const Event& other) const { return id_ == other.id_; }

 private:
  static constexpr size_t kBuiltInCount = 13;

  constexpr Event(size_t id, std::string_view name, Counter counter) : id_(id), name_(name), counter_(counter) {}

  size_t id_;
  std::string_view name_;
  Counter counter_;
};

// The first eight are numbered in the order in which they fire.
inline constexpr Event Event::Started{0, "Started", Counter::Epoch};
inline constexpr Event Event::EpochStarted{1, "EpochStarted", Counter::Epoch};
inline constexpr Event Event::GetBatchStarted{2, "GetBatchStarted", Counter::Iteration};
inline constexpr Event Event::GetBatchCompleted{3, "GetBatchCompleted", Counter::Iteration};
inline constexpr Event Event::IterationStarted{4, "IterationStarted", Counter::Iteration};
inline constexpr Event Event::IterationCompleted{5, "IterationCompleted", Counter::Iteration};
inline constexpr Event Event::EpochCompleted{6, "EpochCompleted", Counter::Epoch};
inline constexpr Event Event::Completed{7, "Completed", Counter::Epoch};
inline constexpr Event Event::DataExhausted{8, "DataExhausted", Counter::Firings};
inline constexpr Event Event::Terminate{9, "Terminate", Counter::Firings};
inline constexpr Event Event::TerminateSingleEpoch{10, "TerminateSingleEpoch", Counter::Firings};
inline constexpr Event Event::Interrupt{11, "Interrupt", Counter::Firings};
inline constexpr Event Event::ExceptionRaised{12, "ExceptionRaised", Counter::Firings};

/// An event with a filter on its counter. `every`, `before` and `after` combine; `once` and `when` stand alone. A
/// filter that could never pass is refused.
class Trigger {
 public:
  Trigger(Event event) : event_(event) {}  // NOLINT(google-explicit-constructor)

  /// Alone, at the multiples of `period`. With `before` or `after`, counted from the first value in that range, as
  /// in Ignite: `every(5).after(8).before(25)` passes 9, 14, 19 and 24.
  [[nodiscard]] Trigger every(int64_t period) const { return with_bound(&Trigger::every_, "every", period); }
  [[nodiscard]] Trigger before(int64_t count) const { return with_bound(&Trigger::before_, "before", count); }
  [[nodiscard]] Trigger after(int64_t count) const { return with_bound(&Trigger::after_, "after", count); }
  [[nodiscard]] Trigger once(std::vector<int64_t> counts) const;
  [[nodiscard]] Trigger when(Event::Predicate predicate) const;

  [[nodiscard]] const Event& event() const { return event_; }
  [[nodiscard]] bool detail_is_filtered() const { return is_filtered_; }
  [[nodiscard]] bool detail_has_predicate() const { return static_cast<bool>(predicate_); }
  [[nodiscard]] bool detail_passes(const State& state, int64_t count) const;

 private:
  [[nodiscard]] Trigger with_bound(std::optional<int64_t> Trigger::* bound, const char* name, int64_t value) const;
  [[nodiscard]] Trigger as_sole_filter(const char* name) const;

  Event event_;
  bool is_filtered_ = false;
  std::optional<int64_t> every_;
  std::optional<int64_t> before_;
  std::optional<int64_t> after_;
  std::vector<int64_t> once_;
  Event::Predicate predicate_;
};

/// Alternatives, joined by `|`. Each fires for itself, so a handler runs twice if two pass at once.
struct Triggers {
  Triggers(Event event) : detail_alternatives{Trigger(event)} {}          // NOLINT(google-explicit-constructor)
  Triggers(Trigger trigger) : detail_alternatives{std::move(trigger)} {}  // NOLINT(google-explicit-constructor)

  std::vector<Trigger> detail_alternatives;
};

Triggers operator|(Triggers left, const Triggers& right);

}  // namespace lockstep
