#include <lockstep/core/timer.h>

#include <lockstep/core/error.h>

namespace lockstep {

Seconds detail::Moment::since(const Moment& earlier) const {
  if (on_host) return *on_host - earlier.on_host.value();
  earlier.on_device.wait();
  on_device.wait();
  return on_device.since(earlier.on_device);
}

detail::Moment detail::Timepiece::now() const {
  if (is_on_device()) return {.on_device = StreamEvent(device, StreamEvent::Timing::On)};
  return {.on_host = clock ? clock() : Seconds(std::chrono::steady_clock::now().time_since_epoch())};
}

void DeferredTimer::start() {
  if (start_) detail::fail("the timer was started twice. Call stop() first");
  start_ = timepiece_.now();
}

void DeferredTimer::stop() {
  if (!start_) detail::fail("the timer was stopped without having been started. Call start() first");
  intervals_.emplace_back(*std::exchange(start_, std::nullopt), timepiece_.now());
}

std::vector<double> DeferredTimer::take(bool wait) {
  std::vector<double> milliseconds;
  for (; !intervals_.empty(); intervals_.pop_front()) {
    const auto& [start, end] = intervals_.front();
    if (!wait && !(end.on_device.is_reached() && start.on_device.is_reached())) break;
    milliseconds.push_back(end.since(start).count() * 1000);
  }
  return milliseconds;
}

}  // namespace lockstep
