#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <future>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include <lockstep/distributed/collectives/core_sharing.h>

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

  /// From now on, asynchronous tasks run at once on their caller's thread.
  void forgo_own_thread() { has_own_thread_ = false; }

  /// From now on, a thread that has submitted tasks shares its core with them. Call it at start-up.
  void share_core() {
    CoreSharing::prepare();
    shares_core_ = true;
  }

  /// `group` names the one whose next collective the task is, if it is one. See `is_awaited_by`.
  template <class Task>
  auto run(Task&& task, const void* group = nullptr) {
    const Turn turn(*this, group);
    return std::forward<Task>(task)();
  }

  template <class Task>
  auto submit(Task task) {
    const auto packaged = std::make_shared<std::packaged_task<decltype(task())()>>(std::move(task));
    auto result = packaged->get_future();
    if (has_own_thread_) {
      enqueue([packaged] { (*packaged)(); });
    } else {
      run(*packaged);
    }
    return result;
  }

  // A long asynchronous task can let a blocking collective overtake it, if that is so on all ranks of the group.

  /// Whether the very next task is a blocking one of `group`, and is waiting.
  [[nodiscard]] bool is_awaited_by(const void* group);

  /// Returns when that task has run.
  void give_way();

 private:
  class Turn {
   public:
    Turn(Executor& executor, const void* group);
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn();

   private:
    Executor& executor_;
    bool overtakes_ = false;
  };

  void enqueue(std::function<void()> task);
  void serve();

  std::mutex mutex_;
  std::condition_variable work_available_;
  std::condition_variable idle_;
  std::deque<std::function<void()>> queue_;
  std::vector<const void*> waiting_;  ///< The groups of the blocking tasks that wait.
  bool busy_ = false;
  bool gives_way_ = false;     ///< Until the waiting task has begun.
  bool is_overtaken_ = false;  ///< Until it has ended.
  bool has_own_thread_ = true;
  bool shares_core_ = false;
  std::optional<CoreSharing> sharing_;  ///< While there are asynchronous tasks.
  bool closing_ = false;
  std::thread thread_;  ///< Started by the first asynchronous call.
};

}  // namespace lockstep::detail
