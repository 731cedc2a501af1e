#include <lockstep/engine/data/prefetcher.h>

#include <condition_variable>
#include <map>
#include <mutex>

#include <ATen/Parallel.h>

#include <lockstep/core/abandoned_threads.h>
#include <lockstep/core/error.h>

namespace lockstep::detail {

struct Prefetcher::Shared {
  struct Result {
    std::shared_ptr<void> item;
    std::exception_ptr error;
  };

  Make make;
  int64_t next_to_take;
  int64_t next_to_make;
  int64_t end;
  Limits limits;

  std::mutex mutex;
  std::condition_variable has_room;
  std::condition_variable has_progressed;
  std::map<int64_t, Result> finished;
  int busy_workers = 0;
  bool stopping = false;

  void work() {
    at::init_num_threads();  // As many as the rank has, so that a sample is the same with workers and without.

    std::unique_lock lock(mutex);
    while (true) {
      has_room.wait(lock, [&] { return stopping || next_to_make - next_to_take < limits.ahead; });
      if (stopping || next_to_make >= end) return;
      const int64_t number = next_to_make++;
      ++busy_workers;
      lock.unlock();
      Result result;
      try {
        result.item = make(number);
      } catch (...) {
        result.error = std::current_exception();
      }
      lock.lock();
      --busy_workers;
      finished.emplace(number, std::move(result));
      has_progressed.notify_one();
    }
  }

  /// Waits in short steps, so that time for which the whole process was suspended does not count.
  template <class Condition>
  bool wait(std::unique_lock<std::mutex>& lock, Seconds patience, const Condition& condition) {
    constexpr Seconds kStep{0.1};
    for (Seconds waited{0}; waited < patience; waited += kStep) {
      if (has_progressed.wait_for(lock, kStep, condition)) return true;
    }
    return condition();
  }
};

Prefetcher::Prefetcher(Make make, int64_t first, int64_t end, Limits limits)
    : shared_(new Shared{std::move(make), first, first, end, limits}) {
  try {
    for (int i = 0; i < limits.workers; ++i) workers_.emplace_back([shared = shared_] { shared->work(); });
  } catch (...) {
    stop();
    throw;
  }
}

Prefetcher::~Prefetcher() {
  stop();
}

void Prefetcher::stop() {
  // An exception is on its way to end the job, and must not be held up for long.
  constexpr Seconds kPatienceWhenFailing{2};
  std::unique_lock lock(shared_->mutex);
  shared_->stopping = true;
  shared_->has_room.notify_all();
  const bool hurried = timed_out_ || std::current_exception() || std::uncaught_exceptions() > 0;
  const bool idle = shared_->wait(lock, hurried ? kPatienceWhenFailing : shared_->limits.timeout,
                                  [&] { return shared_->busy_workers == 0; });
  lock.unlock();
  if (!idle) has_abandoned_threads = true;
  for (std::thread& worker : workers_) idle ? worker.join() : worker.detach();
}

std::shared_ptr<void> Prefetcher::next() {
  Shared& shared = *shared_;
  if (shared.next_to_take >= shared.end) return nullptr;
  if (workers_.empty()) return shared.make(shared.next_to_take++);

  std::unique_lock lock(shared.mutex);
  if (!shared.wait(lock, shared.limits.timeout, [&] { return shared.finished.contains(shared.next_to_take); })) {
    timed_out_ = true;
    fail("the loader's workers did not deliver batch ", shared.next_to_take, " within the timeout of ",
         shared.limits.timeout.count(), " s. The dataset is stuck, or needs a longer --timeout");
  }
  const Shared::Result result = std::move(shared.finished.extract(shared.next_to_take++).mapped());
  shared.has_room.notify_one();
  if (result.error) std::rethrow_exception(result.error);
  return result.item;
}

}  // namespace lockstep::detail
