#include <lockstep/engine/event.h>

#include <algorithm>
#include <array>
#include <map>
#include <mutex>

#include <lockstep/core/error.h>

namespace lockstep {

using detail::fail;

Event::Event(std::string_view name, Counter counter) : counter_(counter) {
  static std::mutex mutex;
  static std::map<std::string, std::pair<size_t, Counter>> known;
  if (name.empty()) fail("an event needs a name");
  constexpr std::array<Event, kBuiltInCount> kBuiltIn{
      Started,        EpochStarted, GetBatchStarted, GetBatchCompleted, IterationStarted,     IterationCompleted,
      EpochCompleted, Completed,    DataExhausted,   Terminate,         TerminateSingleEpoch, Interrupt,
      ExceptionRaised};
  if (std::ranges::count(kBuiltIn, name, &Event::name_) > 0)
    fail("the event ", quote(name), " is built in. Write Event::", name, ", or choose another name");
  const std::scoped_lock lock(mutex);
  const auto& [stored_name, entry] = *known.try_emplace(std::string(name), kBuiltInCount + known.size(), counter).first;
  if (entry.second != counter) fail("the event ", quote(name), " already exists, with another counter");
  id_ = entry.first;
  name_ = stored_name;
}

Trigger Event::every(int64_t period) const {
  return Trigger(*this).every(period);
}

Trigger Event::once(int64_t count) const {
  return once(std::vector{count});
}

Trigger Event::once(std::vector<int64_t> counts) const {
  return Trigger(*this).once(std::move(counts));
}

Trigger Event::before(int64_t count) const {
  return Trigger(*this).before(count);
}

Trigger Event::after(int64_t count) const {
  return Trigger(*this).after(count);
}

Trigger Event::when(Predicate predicate) const {
  return Trigger(*this).when(std::move(predicate));
}

Trigger Trigger::with_bound(std::optional<int64_t> Trigger::* bound, const char* name, int64_t value) const {
  if (value < 1) fail(event_.name(), '.', name, "() needs a count from 1 up, not ", value);
  if (this->*bound || !once_.empty() || predicate_) {
    fail(event_.name(), '.', name,
         "() contradicts the filter that it already has. To fire for either, join them with |");
  }
  Trigger filtered = *this;
  filtered.*bound = value;
  filtered.is_filtered_ = true;
  if (filtered.before_ && *filtered.before_ - filtered.after_.value_or(0) < 2) {
    fail(event_.name(), " can never be both after ", filtered.after_.value_or(0), " and before ", *filtered.before_);
  }
  return filtered;
}

Trigger Trigger::as_sole_filter(const char* name) const {
  if (is_filtered_)
    fail(event_.name(), '.', name, "() cannot be combined with another filter. To fire for either, join them with |");
  Trigger filtered = *this;
  filtered.is_filtered_ = true;
  return filtered;
}

Trigger Trigger::once(std::vector<int64_t> counts) const {
  if (counts.empty() || std::ranges::min(counts) < 1) {
    fail(event_.name(), ".once() needs one or more counts from 1 up, not [", detail::join(counts), ']');
  }
  Trigger filtered = as_sole_filter("once");
  filtered.once_ = std::move(counts);
  return filtered;
}

Trigger Trigger::when(Event::Predicate predicate) const {
  if (!predicate) fail(event_.name(), ".when() needs a function");
  Trigger filtered = as_sole_filter("when");
  filtered.predicate_ = std::move(predicate);
  return filtered;
}

bool Trigger::detail_passes(const State& state, int64_t count) const {
  if (predicate_) return predicate_(state, count);
  if (!once_.empty()) return std::ranges::find(once_, count) != once_.end();
  if (!before_ && !after_) return count % every_.value_or(1) == 0;
  const int64_t first = after_.value_or(0) + 1;
  return count >= first && count < before_.value_or(INT64_MAX) && (count - first) % every_.value_or(1) == 0;
}

Triggers operator|(Triggers left, const Triggers& right) {
  left.detail_alternatives.insert(left.detail_alternatives.end(), right.detail_alternatives.begin(),
                                  right.detail_alternatives.end());
  return left;
}

}  // namespace lockstep
