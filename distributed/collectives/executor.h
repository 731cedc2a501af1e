#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <future>
#include <memory>
#include <mutex>
#include <thread>

namespace lockstep::detail {

/// Runs a process's collectives one at a time, in the order of their calls. Asynchronous ones run on the
/// communication thread. Blocking ones run on the caller's, which saves two thread switches.
class Executor {
 public:
  Executor() = default;
  Executor(const Executor&) = delete;
  Executor& operator=(const Executor&) = delete;

  /// Runs what is still queued.
  ~Executor();

  template <class Task>
  auto run(Task&& task) {
    const Turn turn(*this);
    return std::forward<Task>(task)();
  }

  template <class Task>
  auto submit(Task task) {
    const auto packaged = std::make_shared<std::packaged_task<decltype(task())()>>(std::move(task));
    auto result = packaged->get_future();
    enqueue([packaged] { (*packaged)(); });
    return result;
  }

 private:
  class Turn {
   public:
    explicit Turn(Executor& executor);
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn();

   private:
    Executor& executor_;
  };

  void enqueue(std::function<void()> task);
  void serve();

  std::mutex mutex_;
  std::condition_variable work_available_;
  std::condition_variable idle_;
  std::deque<std::function<void()>> queue_;
  bool busy_ = false;
  bool closing_ = false;
  std::thread thread_;  ///< Started by the first asynchronous call.
};

}  // namespace lockstep::detail
