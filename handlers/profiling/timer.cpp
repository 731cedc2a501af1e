#include <lockstep/handlers/profiling/timer.h>

#include <algorithm>

namespace lockstep {
namespace {

DeferredTimer timer_of(const EngineBase& engine) {
  const auto [device, clock] = engine.detail_timepiece();
  return DeferredTimer(device, clock);
}

}  // namespace

void Timer::attach_to(EngineBase& engine) & {
  engine.on(options_.start, "Timer", [this](const EngineBase& running) {
    intervals_.emplace(timer_of(running)).start();
    total_ = {};
    steps_ = 0;
  });
  engine.on(options_.pause, "Timer", [this] { pause(); });
  if (options_.resume) {
    engine.on(*options_.resume, "Timer", [this](const EngineBase& running) {
      if (!intervals_) intervals_.emplace(timer_of(running));  // A resumed run can begin after `start`.
      if (!intervals_->is_running()) intervals_->start();
    });
  }
  if (options_.step) engine.on(*options_.step, "Timer", [this] { ++steps_; });
}

void Timer::pause() const {
  if (!intervals_ || !intervals_->is_running()) return;
  intervals_->stop();
  add(intervals_->take_finished());
}

void Timer::add(const std::vector<double>& milliseconds) const {
  for (const double interval : milliseconds) total_ += std::chrono::duration<double, std::milli>(interval);
}

Seconds Timer::total() const {
  if (!intervals_) return total_;
  if (intervals_->is_running()) {
    pause();
    intervals_->start();
  }
  add(intervals_->take_all());
  return total_;
}

Seconds Timer::average() const {
  return total() / static_cast<double>(std::max<int64_t>(steps_, 1));
}

}  // namespace lockstep
