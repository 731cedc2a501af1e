#include <lockstep/distributed/gpu/nccl_link.h>

#include <algorithm>
#include <deque>

#include <lockstep/core/abandoned_threads.h>
#include <lockstep/core/error.h>
#include <lockstep/core/random.h>
#include <lockstep/core/stream.h>
#include <lockstep/distributed/gpu/nccl_collectives.h>
#include <lockstep/distributed/startup/rendezvous.h>
#include <lockstep/distributed/startup/store.h>

namespace lockstep::detail {
namespace {

constexpr Seconds kPollPeriod{0.05};
constexpr Seconds kAbortPatience{3};

/// Ranks that only wait for another's GPU hold back so long, so that the rank at fault speaks first.
constexpr Seconds kCulpritsLead{1};

/// A hash, since a list of some thousand ranks would pass TCPStore's limit of 8 KB for a key.
std::string store_prefix_for(const std::vector<int>& members) {
  uint64_t hash = 0;
  for (const int member : members) hash = derive_seed(hash, member);
  return concat("nccl ", hash);
}

}  // namespace

/// What the link shares with its thread.
class NcclLink::Watch {
 public:
  Watch(std::shared_ptr<Health> health, Setup setup) : health_(std::move(health)), setup_(std::move(setup)) {}

  /// Only the thread whose turn it is on the Executor adds communicators, so it reads them without the lock.
  TensorCollectives& among(const std::vector<int>& members) {
    if (members.size() == 1) return *alone_;
    const auto found = std::ranges::find(communicators_, members, &Communicator::members);
    if (found != communicators_.end()) return *found->collectives;

    const auto store = with_prefix(*setup_.store, store_prefix_for(members));
    const auto rank = static_cast<int>(std::ranges::find(members, setup_.rank) - members.begin());
    const auto backend = setup_.platform->communicator(*store, rank, static_cast<int>(members.size()));
    auto collectives = make_nccl_collectives(backend, [this](const Work& work) { add(work); });
    const std::scoped_lock lock(mutex_);
    communicators_.push_back({members, backend, std::move(collectives)});
    return *communicators_.back().collectives;
  }

  void drain() {
    while (oldest_unfinished()) {
      health_->check();
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  }

  /// In the order of their making, which all their members share, since NCCL waits for the node's other ranks here.
  void shut_down() {
    for (const Communicator& communicator : communicators_) communicator.backend->shutdown();
    is_shut_down_ = true;
  }

  void stop() {
    const std::scoped_lock lock(mutex_);
    is_stopping_ = true;
    stop_requested_.notify_one();
  }

  void run() {
    try {
      use_device(setup_.device);
      poll();
    } catch (...) {
      health_->raise({Alarm::Kind::Transport, setup_.rank, message_of()});
    }
    if (!is_shut_down_) abort_all();
  }

 private:
  struct Communicator {
    std::vector<int> members;
    c10::intrusive_ptr<c10d::Backend> backend;
    std::unique_ptr<TensorCollectives> collectives;
  };

  struct Queued {
    Work work;  ///< Null for a lone rank, whose collective is over at its start.
    Call call;
    StreamEvent start;  ///< Reached when this GPU has done all that comes before.
    uint64_t serial;
  };

  /// It drops the finished ones too, so that an error shows at the next call, and not only at the next poll.
  void add(const Work& work) {
    oldest_unfinished();
    const Call call = health_->activity().call;
    const StreamEvent start(setup_.device);
    const std::scoped_lock lock(mutex_);
    queued_.push_back({work, call, start, ++serial_});
  }

  /// Drops the work that has finished, and throws the error of any that has failed. No lock is held during a call into
  /// NCCL, which could block.
  std::optional<Queued> oldest_unfinished() {
    while (true) {
      std::unique_lock lock(mutex_);
      if (queued_.empty()) return std::nullopt;
      Queued oldest = queued_.front();
      lock.unlock();
      if (oldest.work ? !oldest.work->isCompleted() : !oldest.start.is_reached()) return oldest;
      if (const std::exception_ptr error = oldest.work ? oldest.work->exception() : nullptr) {
        fail(oldest.call.describe(), " failed: ", message_of(error), "\nNCCL_DEBUG=WARN shows more");
      }
      lock.lock();
      if (!queued_.empty() && queued_.front().serial == oldest.serial) queued_.pop_front();
    }
  }

  /// Counts its pauses instead of reading a clock, so that time for which the process was suspended does not count.
  void poll() {
    uint64_t timed_serial = 0;
    Seconds waited{0};
    while (pause() && !health_->failed()) {
      const std::optional<Queued> oldest = oldest_unfinished();
      if (!oldest) continue;
      waited = std::exchange(timed_serial, oldest->serial) == oldest->serial ? waited + kPollPeriod : Seconds(0);
      if (waited <= setup_.timeout) continue;
      const std::string late = concat(oldest->call.describe(), " within the timeout of ", setup_.timeout.count(), " s");
      if (!oldest->start.is_reached()) {
        fail("its GPU did not reach ", late,
             ". It is stuck or still busy with earlier work. If that is meant to take so long, raise --timeout");
      }
      if (waited > setup_.timeout + kCulpritsLead) {
        fail("its GPU did not finish ", late, ". NCCL's network may have stalled: NCCL_DEBUG=INFO shows more");
      }
    }
  }

  bool pause() {
    std::unique_lock lock(mutex_);
    return !stop_requested_.wait_for(lock, kPollPeriod, [&] { return is_stopping_; });
  }

  /// All at once, since aborting one waits for the GPU, which another's collective may be holding. Their errors are
  /// dropped: the job has failed already, and its cause is known.
  void abort_all() {
    std::vector<std::future<void>> aborts;  // Awaited when they are destroyed, after the lock is released.
    const std::scoped_lock lock(mutex_);
    aborts.reserve(communicators_.size());
    for (const Communicator& communicator : communicators_) {
      // Its destructor would join LibTorch's threads, which wait for a GPU or a store that may never answer again.
      c10::raw::intrusive_ptr::incref(communicator.backend.get());
      has_abandoned_threads = true;
      aborts.push_back(std::async(std::launch::async, [this, backend = communicator.backend] {
        use_device(setup_.device);
        backend->abort();
      }));
    }
  }

  std::shared_ptr<Health> health_;
  Setup setup_;
  std::mutex mutex_;
  std::condition_variable stop_requested_;
  bool is_stopping_ = false;
  std::atomic<bool> is_shut_down_ = false;
  std::vector<Communicator> communicators_;
  std::unique_ptr<TensorCollectives> alone_ = make_lone_collectives([this] { add({}); });
  std::deque<Queued> queued_;
  uint64_t serial_ = 0;
};

NcclLink::NcclLink(std::shared_ptr<Health> health, Setup setup)
    : watch_(std::make_shared<Watch>(std::move(health), std::move(setup))) {
  std::packaged_task<void()> task([watch = watch_] { watch->run(); });
  ended_ = task.get_future();
  thread_ = std::thread(std::move(task));
}

NcclLink::~NcclLink() {
  close();
}

TensorCollectives& NcclLink::among(const std::vector<int>& members) {
  return watch_->among(members);
}

void NcclLink::drain() const {
  watch_->drain();
}

void NcclLink::shut_down() {
  watch_->shut_down();
  close();
}

void NcclLink::close() {
  if (!thread_.joinable()) return;
  watch_->stop();
  if (ended_.wait_for(kAbortPatience) == std::future_status::ready) {
    thread_.join();
  } else {
    has_abandoned_threads = true;
    thread_.detach();
  }
}

}  // namespace lockstep::detail
