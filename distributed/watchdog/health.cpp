#include <lockstep/distributed/watchdog/health.h>

#include <sys/eventfd.h>

#include <lockstep/distributed/job_error.h>

namespace lockstep::detail {

Health::Health() : wake_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  if (!wake_) fail_with_errno("cannot create an event descriptor");
}

void Health::enter(const Call& call, const std::shared_ptr<const std::vector<int>>& members) {
  const std::scoped_lock lock(mutex_);
  activity_.call = call;
  if (activity_.members != members) activity_.members = members;
  ++activity_.serial;
  activity_.waiting = true;
}

void Health::leave() {
  const std::scoped_lock lock(mutex_);
  activity_.waiting = false;
}

Failure Health::raise(const Alarm& alarm) {
  std::unique_lock lock(mutex_);
  if (!alarm_) alarm_ = alarm;
  wake();
  verdict_reached_.wait(lock, [&] { return failed() || !watched_; });
  const int thrower = alarm.kind == Alarm::Kind::Threw ? alarm.rank : -1;
  conclude_locked({.verdict = {.cause = alarm.text, .thrower = thrower}, .message = alarm.text, .announces = true});
  return failure_;
}

void Health::on_failure(std::function<void()> action) {
  const std::scoped_lock lock(mutex_);
  if (failed()) {
    action();
  } else {
    actions_.push_back(std::move(action));
  }
}

void Health::close() {
  const std::scoped_lock lock(mutex_);
  actions_.clear();
  conclude_locked({.message = "this World's job has ended"});
}

std::optional<Failure> Health::failure() const {
  return failed() ? std::optional(failure_) : std::nullopt;
}

void Health::set_watched(bool watched) {
  const std::scoped_lock lock(mutex_);
  watched_ = watched;
  verdict_reached_.notify_all();
}

Activity Health::activity() const {
  const std::scoped_lock lock(mutex_);
  return activity_;
}

std::optional<Alarm> Health::alarm() const {
  const std::scoped_lock lock(mutex_);
  return alarm_;
}

void Health::conclude(Failure failure) {
  const std::scoped_lock lock(mutex_);
  conclude_locked(std::move(failure));
}

void Health::conclude_locked(Failure failure) {
  if (failed()) return;
  failure_ = std::move(failure);  // It never changes again, so readers need only see the flag.
  failed_.store(true, std::memory_order_release);
  for (const auto& action : std::exchange(actions_, {})) action();
  verdict_reached_.notify_all();
}

void Health::wake() const {
  eventfd_write(wake_.get(), 1);
}

void Health::clear_wake() const {
  eventfd_t count = 0;
  eventfd_read(wake_.get(), &count);
}

void Health::throw_failure() const {
  throw JobError(failure_.message);
}

}  // namespace lockstep::detail
