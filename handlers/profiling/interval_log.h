#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <map>
#include <utility>

#include <lockstep/core/timer.h>

namespace lockstep::detail {

/// Nested intervals of a device's work, each with a Label, which are read once the device has passed them.
template <class Label>
class IntervalLog {
 public:
  struct Interval {
    Label label;
    Moment start;
    Seconds length;
    Seconds own;  ///< Without the intervals inside it.
  };

  explicit IntervalLog(Timepiece timepiece = {}) : timepiece_(std::move(timepiece)) {}

  [[nodiscard]] const Timepiece& timepiece() const { return timepiece_; }

  /// Unless `is_apart`, it lies inside the innermost open interval that is not apart either.
  uint64_t begin(Label label, bool is_apart = false) {
    const auto outer = std::find_if(open_.rbegin(), open_.rend(), [](const Entry& entry) { return !entry.is_apart; });
    const uint64_t parent = is_apart || outer == open_.rend() ? 0 : outer->id;
    open_.push_back({std::move(label), ++latest_id_, parent, is_apart, timepiece_.now()});
    return latest_id_;
  }

  void end(uint64_t id) {
    const auto found = std::ranges::find(open_, id, &Entry::id);
    if (found == open_.end()) return;
    found->end = timepiece_.now();
    closed_.push_back(std::move(*found));
    open_.erase(found);
  }

  /// Passes the closed intervals to `take`, in the order of their ends. Unless `wait`, it stops at the first that the
  /// device has not finished.
  template <class Take>
  void harvest(bool wait, const Take& take) {
    while (!closed_.empty() && (wait || closed_.front().end.on_device.is_reached())) {
      Entry entry = std::move(closed_.front());
      closed_.pop_front();
      const Seconds length = entry.end.since(entry.start);
      const auto inside = time_inside_.extract(entry.id);
      if (entry.parent != 0) time_inside_[entry.parent] += length;
      const Seconds own = std::max(length - (inside ? inside.mapped() : Seconds(0)), Seconds(0));
      take(Interval{std::move(entry.label), std::move(entry.start), length, own});
    }
  }

 private:
  struct Entry {
    Label label;
    uint64_t id;
    uint64_t parent;
    bool is_apart;
    Moment start;
    Moment end;
  };

  Timepiece timepiece_;
  uint64_t latest_id_ = 0;
  std::deque<Entry> open_;
  std::deque<Entry> closed_;
  std::map<uint64_t, Seconds> time_inside_;
};

}  // namespace lockstep::detail
