#include <lockstep/distributed/collectives/executor.h>

#include <algorithm>
#include <utility>

#include <lockstep/distributed/backends/backoff.h>

namespace lockstep::detail {

Executor::~Executor() {
  {
    const std::scoped_lock lock(mutex_);
    closing_ = true;
  }
  work_available_.notify_one();
  if (thread_.joinable()) thread_.join();
}

Executor::Turn::Turn(Executor& executor, const void* group) : executor_(executor) {
  std::unique_lock lock(executor_.mutex_);
  executor_.waiting_.push_back(group);
  const auto may_overtake = [&] { return executor_.gives_way_ && executor_.waiting_.front() == group; };
  executor_.idle_.wait(lock, [&] { return may_overtake() || (!executor_.busy_ && executor_.queue_.empty()); });
  executor_.waiting_.erase(std::ranges::find(executor_.waiting_, group));
  overtakes_ = std::exchange(executor_.gives_way_, false);
  executor_.busy_ = true;
}

Executor::Turn::~Turn() {
  const std::scoped_lock lock(executor_.mutex_);
  if (overtakes_) {
    executor_.is_overtaken_ = false;
    executor_.work_available_.notify_one();
    return;
  }
  executor_.busy_ = false;
  if (executor_.queue_.empty()) {
    executor_.idle_.notify_all();
  } else {
    executor_.work_available_.notify_one();
  }
}

bool Executor::is_awaited_by(const void* group) {
  const std::scoped_lock lock(mutex_);
  return has_own_thread_ && queue_.empty() && waiting_.size() == 1 && waiting_.front() == group;
}

void Executor::give_way() {
  std::unique_lock lock(mutex_);
  gives_way_ = is_overtaken_ = true;
  idle_.notify_all();
  work_available_.wait(lock, [&] { return !is_overtaken_; });
}

void Executor::enqueue(std::function<void()> task) {
  const std::scoped_lock lock(mutex_);
  if (!thread_.joinable()) thread_ = std::thread([this] { serve(); });
  queue_.push_back(std::move(task));
  if (shares_core_ && !sharing_) sharing_.emplace();
  work_available_.notify_one();
}

void Executor::serve() {
  Backoff::in_background = true;
  std::unique_lock lock(mutex_);
  while (true) {
    work_available_.wait(lock, [&] { return queue_.empty() ? closing_ : !busy_; });
    if (queue_.empty()) return;
    std::function<void()> task = std::move(queue_.front());
    queue_.pop_front();
    busy_ = true;
    lock.unlock();
    task();
    task = nullptr;
    lock.lock();
    busy_ = false;
    if (!queue_.empty()) continue;
    sharing_.reset();
    idle_.notify_all();
  }
}

}  // namespace lockstep::detail
