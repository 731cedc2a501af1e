#pragma once

#include <functional>
#include <memory>
#include <string>
#include <unordered_map>

#include <torch/csrc/monitor/counters.h>
#include <torch/csrc/monitor/events.h>

/// LibTorch's `torch::monitor`: events and statistics that any thread of a process can report. Nothing here is shared
/// between ranks.
namespace lockstep::monitor {

using torch::monitor::Aggregation;
using torch::monitor::Event;
using torch::monitor::Stat;

/// Each value is a `std::string`, `double`, `int64_t` or `bool`.
using EventData = std::unordered_map<std::string, torch::monitor::data_value_t>;

/// Passes an event of the present time to every subscription, on this thread.
void log_event(std::string name, EventData data = {});

/// While it lives, `handler` gets all of the process's events, one at a time, on the threads that log them. The handler
/// runs under LibTorch's lock, so it must not log events, add to a Stat, or make or end a subscription. If it throws,
/// that is a warning.
class Subscription {
 public:
  explicit Subscription(std::function<void(const Event&)> handler);
  Subscription(Subscription&& other) noexcept = default;
  Subscription& operator=(Subscription&& other) noexcept = default;

  /// The handler is not running when this returns, and never runs again.
  void cancel() { registration_.reset(); }

 private:
  std::shared_ptr<void> registration_;
};

}  // namespace lockstep::monitor
