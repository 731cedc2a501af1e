#include <sched.h>

#include <condition_variable>
#include <map>
#include <mutex>

#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include <lockstep/core/environment.h>
#include <lockstep/core/error.h>
#include <lockstep/core/random.h>
#include <lockstep/distributed/backends/link.h>
#include <lockstep/distributed/startup/cores.h>
#include <lockstep/distributed/startup/store.h>
#include <lockstep/distributed/watchdog/uninterruptible.h>

namespace lockstep::detail {
namespace {

using c10d::ProcessGroupGloo;

/// The watchdog keeps time and interrupts the wait. Gloo's own timeout would close connections and blur the cause.
constexpr std::chrono::hours kNoGlooTimeout{24 * 365};

/// In a larger job, two ranks connect only when they first have something to say, since most pairs never do. A job
/// with a secret cannot wait for that, since Gloo would give a pair's place to whoever came first.
constexpr int kMostRanksInFullMesh = 16;

/// Gloo's socket thread inherits two settings from the thread that starts it while this lives.
///
/// It does not pre-empt others when it wakes. It spins on a lock that the calling thread holds while it sends, so
/// pre-empting that one on a shared core wastes a whole time slice. And it may use any of `cpus`, or each message would
/// wait for a time slice of whatever else runs on the rank's core, even while another rank's is idle.
class SocketThreadSettings {
 public:
  explicit SocketThreadSettings(const std::vector<int>& cpus) : widens_(cpus.size() > own_cpus_.size()) {
    apply(SCHED_BATCH, cpus);
  }
  SocketThreadSettings(const SocketThreadSettings&) = delete;
  SocketThreadSettings& operator=(const SocketThreadSettings&) = delete;
  ~SocketThreadSettings() { apply(SCHED_OTHER, own_cpus_); }

 private:
  void apply(int policy, const std::vector<int>& cpus) const {
    const sched_param no_priority{};
    if (has_default_policy_) sched_setscheduler(0, policy, &no_priority);
    if (widens_) bind_thread(0, cpus);
  }

  bool has_default_policy_ = sched_getscheduler(0) == SCHED_OTHER;
  std::vector<int> own_cpus_ = cpus_of(cpus_by_core());
  bool widens_;
};

auto make_device(const GlooPlace& place, bool connects_lazily) {
  const SocketThreadSettings settings(place.node_cpus);
  const auto interfaces = process_variable("GLOO_SOCKET_IFNAME");
  try {
    return interfaces ? ProcessGroupGloo::createDeviceForInterface(split(*interfaces, ',').front(), connects_lazily)
                      : ProcessGroupGloo::createDeviceForHostname(place.address, connects_lazily);
  } catch (const std::exception&) {
    fail("Gloo cannot use ", interfaces ? "GLOO_SOCKET_IFNAME=" + quote(*interfaces) : "the address " + place.address,
         ". 'lockstep doctor' lists the interfaces. Gloo says: ", message_of());
  }
}

at::Tensor bytes_of(const Buffer& buffer) {
  return buffer.count > 0 ? at::from_blob(buffer.data, {buffer.bytes()}, at::kByte) : at::empty({0}, at::kByte);
}

/// Gloo takes a caller's word for its rank, so each end of a connection proves it before any data travels.
void check_peers(ProcessGroupGloo& group, const Secret& secret, std::chrono::milliseconds timeout) {
  const auto statement = [](int from, int to) { return concat(from, " to ", to); };
  std::string own;
  for (int peer = 0; peer < group.getSize(); ++peer) own += secret.sign(statement(group.getRank(), peer));
  at::Tensor sent = at::from_blob(own.data(), {std::ssize(own)}, at::kByte).clone();
  at::Tensor received = sent.clone();
  std::vector<int64_t> even_parts;
  group.alltoall_base(received, sent, even_parts, even_parts, {.timeout = timeout})->wait();
  const std::string_view proofs(static_cast<const char*>(received.const_data_ptr()), own.size());
  const size_t length = own.size() / group.getSize();
  for (int peer = 0; peer < group.getSize(); ++peer) {
    if (!secret.has_signed(statement(peer, group.getRank()), proofs.substr(peer * length, length)))
      fail("a process without this job's secret has connected to Gloo in a rank's place. Keep it from the job's nodes");
  }
}

/// Where the waiting thread meets those that end its wait: Gloo's, and the watchdog's.
struct GlooWait {
  std::mutex mutex;
  std::condition_variable has_changed;
  std::span<const c10::intrusive_ptr<c10d::Work>> transfers;

  void wake() {
    const std::scoped_lock lock(mutex);
    has_changed.notify_all();
  }

  void interrupt() {
    const std::scoped_lock lock(mutex);
    for (const auto& transfer : transfers) transfer->abort();
    has_changed.notify_all();
  }

  void set_transfers(decltype(transfers) pending) {
    const std::scoped_lock lock(mutex);
    transfers = pending;
  }
};

/// Gloo's reduce-scatter is a whole all-reduce, and its all-gather makes two copies and needs equal parts. So both are
/// left to its all-to-all.
class GlooCommunicator final : public Communicator {
 public:
  GlooCommunicator(const Health& health, std::shared_ptr<GlooWait> wait, c10::intrusive_ptr<ProcessGroupGloo> group)
      : health_(health), wait_(std::move(wait)), group_(std::move(group)) {}

  void all_to_all(const Buffer& sent, const Partition& by_receiver, const Buffer& received,
                  const Partition& by_sender) override {
    std::vector<int64_t> sent_bytes;
    std::vector<int64_t> received_bytes;
    for (int peer = 0; peer < by_sender.parts(); ++peer) {
      sent_bytes.push_back(by_receiver.part_of(sent, peer).bytes());
      received_bytes.push_back(by_sender.part_of(received, peer).bytes());
    }
    at::Tensor input = bytes_of(sent);
    at::Tensor output = bytes_of(received);
    await(group_->alltoall_base(output, input, received_bytes, sent_bytes, {.timeout = kNoGlooTimeout}));
  }

  void broadcast(const Buffer& buffer, int root) override {
    std::vector tensors{bytes_of(buffer)};
    await(group_->broadcast(tensors, {.rootRank = root, .timeout = kNoGlooTimeout}));
  }

  void all_reduce_sum(const Buffer& buffer) override {
    std::vector tensors{at::from_blob(buffer.data, {buffer.count}, buffer.type)};
    await(group_->allreduce(tensors, {.timeout = kNoGlooTimeout}));
  }

 private:
  /// Gloo's thread uses the buffers until the work has ended, so this never returns sooner.
  void await(const c10::intrusive_ptr<c10d::Work>& work) {
    const c10::intrusive_ptr<c10::ivalue::Future> future = work->getFuture();
    future->addCallback([wait = wait_](c10::ivalue::Future& /*done*/) { wait->wake(); }, /*uses_future=*/false);
    {
      std::unique_lock lock(wait_->mutex);
      wait_->has_changed.wait(lock, [&] { return future->completed() || health_.failed(); });
    }
    while (!future->completed()) close_connections();
    work->wait();
  }

  /// Gloo cannot abort a collective, but fails all of a group's work when one wait in it times out.
  void close_connections() {
    try {
      std::vector tensors{at::empty({1}, at::kByte)};
      group_->recvAnysource(tensors, INT32_MAX)->wait(std::chrono::milliseconds(1));
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): that is the timeout
    }
  }

  const Health& health_;
  std::shared_ptr<GlooWait> wait_;
  c10::intrusive_ptr<ProcessGroupGloo> group_;
};

class GlooLink final : public Link {
 public:
  GlooLink(const std::shared_ptr<Health>& health, Store store, int rank, int size, const GlooPlace& place,
           Seconds timeout)
      : health_(health),
        guard_(health),
        store_(std::move(store)),
        timeout_(std::chrono::ceil<std::chrono::milliseconds>(timeout)),
        is_full_mesh_(size <= kMostRanksInFullMesh || store_.secret.has_value()),
        device_(make_device(place, /*connects_lazily=*/false)),
        everyone_(connect("all", rank, size, is_full_mesh_ ? device_ : make_device(place, true))) {
    health->on_failure([wait = wait_] { wait->interrupt(); });
  }

  void exchange(std::span<const Transfer> sends, std::span<const Transfer> receives, int tag) override {
    std::vector<c10::intrusive_ptr<c10d::Work>> works;
    // These wait for a connection that is yet to be made.
    guard_.run([&] {
      for (const Transfer& transfer : receives) {
        std::vector tensors{bytes_of(transfer.buffer)};
        works.push_back(everyone_->recv(tensors, transfer.peer, tag));
      }
      for (const Transfer& transfer : sends) {
        std::vector tensors{bytes_of(transfer.buffer)};
        works.push_back(everyone_->send(tensors, transfer.peer, tag));
      }
    });
    // Destroying a work withdraws its buffer from Gloo, so none may outlive this call, however it ends.
    wait_->set_transfers(works);
    const auto forget = c10::make_scope_exit([&] { wait_->set_transfers({}); });
    for (const auto& work : works) {
      health_->check();
      work->wait(kNoGlooTimeout);
    }
    health_->check();
  }

  Communicator& among(const std::vector<int>& members, int rank) override {
    if (const auto found = communicators_.find(members); found != communicators_.end()) return found->second;
    const auto size = static_cast<int>(members.size());
    uint64_t name = 0;
    for (const int member : members) name = derive_seed(name, member);
    auto group = is_full_mesh_ && size == everyone_->getSize() && std::ranges::is_sorted(members)
                     ? everyone_
                     : guard_.run([&] { return connect(concat(name), rank, size, device_); });
    return communicators_.try_emplace(members, *health_, wait_, std::move(group)).first->second;
  }

 private:
  using Device = std::shared_ptr<gloo::transport::Device>;

  [[nodiscard]] c10::intrusive_ptr<ProcessGroupGloo> connect(const std::string& name, int rank, int size,
                                                             Device device) const {
    const auto options = ProcessGroupGloo::Options::create(timeout_);
    options->devices.push_back(std::move(device));
    options->threads = 1;
    const std::shared_ptr<Store> store = with_prefix(store_, name);
    auto group = c10::make_intrusive<ProcessGroupGloo>(store->keys, rank, size, options);
    if (store->secret) check_peers(*group, *store->secret, timeout_);
    return group;
  }

  std::shared_ptr<Health> health_;
  Uninterruptible guard_;
  std::shared_ptr<GlooWait> wait_ = std::make_shared<GlooWait>();
  Store store_;
  std::chrono::milliseconds timeout_;
  bool is_full_mesh_;
  Device device_;
  c10::intrusive_ptr<ProcessGroupGloo> everyone_;
  std::map<std::vector<int>, GlooCommunicator> communicators_;
};

}  // namespace

std::shared_ptr<Link> make_gloo_link(const std::shared_ptr<Health>& health, const Store& store, int rank, int size,
                                     const GlooPlace& place, Seconds timeout) {
  return std::make_shared<GlooLink>(health, store, rank, size, place, timeout);
}

}  // namespace lockstep::detail
