#pragma once

#include <deque>
#include <functional>
#include <optional>
#include <utility>
#include <vector>

#include <lockstep/core/stream.h>

namespace lockstep {

/// Seconds since any fixed moment.
using HostClock = std::function<Seconds()>;

namespace detail {

/// A reading of a Timepiece, which a device may not have reached yet.
struct Moment {
  std::optional<Seconds> on_host;
  StreamEvent on_device;

  /// Waits for both.
  [[nodiscard]] Seconds since(const Moment& earlier) const;
};

/// The clock of the work on a device: events on its current stream, or the host's steady clock for the CPU. A given
/// `clock` replaces either.
struct Timepiece {
  c10::Device device = c10::kCPU;
  HostClock clock;

  [[nodiscard]] bool is_on_device() const { return !device.is_cpu() && !clock; }
  [[nodiscard]] Moment now() const;
};

}  // namespace detail

/// Times many intervals of a device's work without stalling it, since they are read later. They are measured by events
/// on the stream that is current at `start` and `stop`. For the CPU, they come from the host's steady clock.
class DeferredTimer {
 public:
  /// Pass `at::kCPU` to time the host whatever the rank computes on. A `clock` replaces the device's.
  explicit DeferredTimer(c10::Device device, HostClock clock = {}) : timepiece_{device, std::move(clock)} {}

  /// Starting twice, or stopping unstarted, is an error.
  void start();
  void stop();

  /// Forgets the interval that is open, if one is.
  void cancel() { start_.reset(); }

  [[nodiscard]] bool is_running() const { return start_.has_value(); }
  [[nodiscard]] bool uses_device_events() const { return timepiece_.is_on_device(); }

  /// The milliseconds of the intervals that the device has finished and that were not taken before, oldest first.
  std::vector<double> take_finished() { return take(false); }

  /// The same for all that were stopped, which waits for the device.
  std::vector<double> take_all() { return take(true); }

 private:
  std::vector<double> take(bool wait);

  detail::Timepiece timepiece_;
  std::optional<detail::Moment> start_;
  std::deque<std::pair<detail::Moment, detail::Moment>> intervals_;
};

/// Times one interval at a time, as DeferredTimer does, and waits for the result.
class DeviceTimer {
 public:
  explicit DeviceTimer(c10::Device device, HostClock clock = {}) : timer_(device, std::move(clock)) {}

  void start() { timer_.start(); }

  /// The milliseconds since `start`.
  double stop() {
    timer_.stop();
    return timer_.take_all().back();
  }

  [[nodiscard]] bool uses_device_events() const { return timer_.uses_device_events(); }

 private:
  DeferredTimer timer_;
};

}  // namespace lockstep
