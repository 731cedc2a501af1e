#include <sched.h>

#include <mutex>

#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include <lockstep/core/environment.h>
#include <lockstep/core/error.h>
#include <lockstep/distributed/backends/link.h>
#include <lockstep/distributed/startup/store.h>

namespace lockstep::detail {
namespace {

using c10d::ProcessGroupGloo;

/// The watchdog keeps time and interrupts the wait. Gloo's own timeout would close connections and blur the cause.
constexpr std::chrono::hours kNoGlooTimeout{24 * 365};

class GlooLink final : public Link {
 public:
  GlooLink(std::shared_ptr<Health> health, c10::intrusive_ptr<ProcessGroupGloo> group)
      : health_(std::move(health)), group_(std::move(group)) {}

  void exchange(std::span<const Transfer> sends, std::span<const Transfer> receives, int tag) override {
    std::vector<c10::intrusive_ptr<c10d::Work>> works;
    for (const Transfer& transfer : receives) {
      std::vector tensors{as_tensor(transfer.buffer)};
      works.push_back(group_->recv(tensors, transfer.peer, tag));
    }
    for (const Transfer& transfer : sends) {
      std::vector tensors{as_tensor(transfer.buffer)};
      works.push_back(group_->send(tensors, transfer.peer, tag));
    }
    // Destroying a work withdraws its buffer from Gloo, so none may outlive this call, however it ends.
    const Interruptible interruptible(*this, works);
    for (const auto& work : works) {
      health_->check();
      work->wait(kNoGlooTimeout);
    }
    health_->check();
  }

  void interrupt() {
    const std::scoped_lock lock(mutex_);
    for (const auto& work : pending_) work->abort();
  }

 private:
  using Works = std::span<const c10::intrusive_ptr<c10d::Work>>;

  class Interruptible {
   public:
    Interruptible(GlooLink& link, Works works) : link_(link) { link_.set_pending(works); }
    Interruptible(const Interruptible&) = delete;
    Interruptible& operator=(const Interruptible&) = delete;
    ~Interruptible() { link_.set_pending({}); }

   private:
    GlooLink& link_;
  };

  void set_pending(Works works) {
    const std::scoped_lock lock(mutex_);
    pending_ = works;
  }

  static at::Tensor as_tensor(const Buffer& buffer) { return at::from_blob(buffer.data, {buffer.bytes()}, at::kByte); }

  std::shared_ptr<Health> health_;
  c10::intrusive_ptr<ProcessGroupGloo> group_;
  std::mutex mutex_;
  Works pending_;
};

/// Threads started while this lives do not pre-empt others when they wake. Gloo's socket thread spins on a lock that
/// the calling thread holds while it sends, so pre-empting that one on a shared core wastes a whole time slice.
class PoliteThreads {
 public:
  PoliteThreads() { set_policy(SCHED_BATCH); }
  PoliteThreads(const PoliteThreads&) = delete;
  PoliteThreads& operator=(const PoliteThreads&) = delete;
  ~PoliteThreads() { set_policy(SCHED_OTHER); }

 private:
  void set_policy(int policy) const {
    const sched_param no_priority{};
    if (has_default_policy_) sched_setscheduler(0, policy, &no_priority);
  }

  bool has_default_policy_ = sched_getscheduler(0) == SCHED_OTHER;
};

auto make_device(const std::string& address) {
  const PoliteThreads polite;
  const auto interfaces = process_variable("GLOO_SOCKET_IFNAME");
  try {
    return interfaces ? ProcessGroupGloo::createDeviceForInterface(split(*interfaces, ',').front())
                      : ProcessGroupGloo::createDeviceForHostname(address);
  } catch (const std::exception&) {
    fail("Gloo cannot use ", interfaces ? "GLOO_SOCKET_IFNAME=" + quote(*interfaces) : "the address " + address,
         ". 'lockstep doctor' lists the interfaces. Gloo says: ", message_of());
  }
}

}  // namespace

std::shared_ptr<Link> make_gloo_link(const std::shared_ptr<Health>& health, const Store& store, int rank, int size,
                                     const std::string& address, Seconds timeout) {
  const auto options = ProcessGroupGloo::Options::create(std::chrono::ceil<std::chrono::milliseconds>(timeout));
  options->devices.push_back(make_device(address));
  options->threads = 1;
  auto link =
      std::make_shared<GlooLink>(health, c10::make_intrusive<ProcessGroupGloo>(store.keys, rank, size, options));
  health->on_failure([weak = std::weak_ptr(link)] {
    if (const auto alive = weak.lock()) alive->interrupt();
  });
  return link;
}

}  // namespace lockstep::detail
