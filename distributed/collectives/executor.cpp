#include <lockstep/distributed/collectives/executor.h>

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

Executor::Turn::Turn(Executor& executor) : executor_(executor) {
  std::unique_lock lock(executor_.mutex_);
  executor_.idle_.wait(lock, [&] { return !executor_.busy_ && executor_.queue_.empty(); });
  executor_.busy_ = true;
}

Executor::Turn::~Turn() {
  const std::scoped_lock lock(executor_.mutex_);
  executor_.busy_ = false;
  if (executor_.queue_.empty()) {
    executor_.idle_.notify_all();
  } else {
    executor_.work_available_.notify_one();
  }
}

void Executor::enqueue(std::function<void()> task) {
  const std::scoped_lock lock(mutex_);
  if (!thread_.joinable()) thread_ = std::thread([this] { serve(); });
  queue_.push_back(std::move(task));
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
    if (queue_.empty()) idle_.notify_all();
  }
}

}  // namespace lockstep::detail
