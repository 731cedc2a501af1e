#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include <lockstep/core/file.h>
#include <lockstep/distributed/collectives/call.h>
#include <lockstep/distributed/watchdog/diagnosis.h>

namespace lockstep::detail {

/// The collective that this rank is in, or else its latest.
struct Activity {
  Call call;
  std::shared_ptr<const std::vector<int>> members;
  uint64_t serial = 0;  ///< Counts this rank's collectives in all groups.
  bool waiting = false;
};

/// The end of a failed job, as this rank sees it.
struct Failure {
  Verdict verdict;
  std::string message;
  bool announces = false;  ///< One rank of each node prints the message.
};

/// Where collectives and the watchdog meet: they record what they do, and it records that the job has failed.
/// Thread-safe.
class Health {
 public:
  Health();

  [[nodiscard]] bool failed() const { return failed_.load(std::memory_order_acquire); }

  /// Throws JobError if the job has failed. Every wait calls it, so the watchdog alone keeps time.
  void check() const {
    if (failed()) throw_failure();
  }

  void enter(const Call& call, const std::shared_ptr<const std::vector<int>>& members);
  void leave();

  /// Fails the job, and waits a few seconds at most for the watchdog's verdict, which may name an earlier cause.
  Failure raise(const Alarm& alarm);

  /// `action` runs once, on any thread, when the job fails. It must be quick and must not call back.
  void on_failure(std::function<void()> action);

  /// Marks the good end of the job: later collectives throw, and no action runs.
  void close();

  [[nodiscard]] std::optional<Failure> failure() const;

  // The watchdog's side.

  void set_watched(bool watched);
  [[nodiscard]] Activity activity() const;
  [[nodiscard]] std::optional<Alarm> alarm() const;
  void conclude(Failure failure);

  /// Becomes readable after `wake` or `raise`, until `clear_wake`.
  [[nodiscard]] int wake_descriptor() const { return wake_.get(); }
  void wake() const;
  void clear_wake() const;

 private:
  [[noreturn]] void throw_failure() const;
  void conclude_locked(Failure failure);

  mutable std::mutex mutex_;
  std::condition_variable verdict_reached_;
  std::atomic<bool> failed_ = false;
  bool watched_ = false;
  Activity activity_;
  std::optional<Alarm> alarm_;
  Failure failure_;
  std::vector<std::function<void()>> actions_;
  Descriptor wake_;
};

}  // namespace lockstep::detail
