#include <lockstep/distributed/startup/rendezvous.h>

#include <algorithm>
#include <functional>
#include <numeric>
#include <random>
#include <thread>

#include <c10/util/Logging.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include <lockstep/core/error.h>
#include <lockstep/distributed/startup/sockets.h>
#include <lockstep/distributed/startup/store.h>

namespace lockstep::detail {
namespace {

std::string did_not_join(const std::vector<int>& missing, int size, Seconds timeout) {
  return concat(name_ranks(missing), " of ", size, " did not join within ", timeout.count(),
                " s. Check that every node has started, with the same master address, port and rank count");
}

/// Returns false after `timeout`. It polls, because the store's own wait cannot say who is missing.
bool poll_until(const std::function<bool()>& condition, Seconds timeout) {
  const auto start = std::chrono::steady_clock::now();
  for (Seconds pause(0.0005); !condition(); pause = std::min(pause * 1.2, Seconds(0.1))) {
    if (std::chrono::steady_clock::now() - start > timeout) return false;
    std::this_thread::sleep_for(pause);
  }
  return true;
}

class StoreRendezvous final : public Rendezvous {
 public:
  StoreRendezvous(std::shared_ptr<Store> store, int rank, int size)
      : store_(std::move(store)), rank_(rank), size_(size) {}

  std::vector<std::string> all_gather(const std::string& message, Seconds timeout) override {
    std::vector<std::string> keys;
    keys.reserve(size_);
    for (int rank = 0; rank < size_; ++rank) keys.push_back(concat("round ", round_, '/', rank));
    ++round_;

    try {
      if (store_->keys->add(keys[rank_] + "/claims", 1) > 1) {
        give_up(concat("two processes claim to be rank ", rank_,
                       ". Give each node its own node rank, and each job its own port"));
      }
      store_->keys->set(keys[rank_], message);
      wait_for(keys, timeout);
      std::vector<std::string> messages;
      for (const auto& bytes : store_->keys->multiGet(keys)) messages.emplace_back(bytes.begin(), bytes.end());
      return messages;
    } catch (const c10::Error& error) {
      fail("lost the connection to rank 0 while the job was starting: ", error.what_without_backtrace());
    }
  }

 private:
  static constexpr const char* kFailureKey = "failure";

  /// Tells the other waiting ranks why, and gives them time to read it before the store goes.
  [[noreturn]] void give_up(const std::string& reason) const {
    store_->keys->set(kFailureKey, reason);
    std::this_thread::sleep_for(Seconds(0.5));
    fail(reason);
  }

  void wait_for(const std::vector<std::string>& keys, Seconds timeout) const {
    const auto have_arrived = [&] {
      if (store_->keys->check(keys)) return true;
      if (store_->keys->check({kFailureKey})) give_up(store_->keys->get_to_str(kFailureKey));
      return false;
    };
    if (poll_until(have_arrived, timeout)) return;
    std::vector<int> missing;
    for (int rank = 0; rank < size_; ++rank) {
      if (!store_->keys->check({keys[rank]})) missing.push_back(rank);
    }
    if (!missing.empty()) give_up(did_not_join(missing, size_, timeout));
  }

  std::shared_ptr<Store> store_;
  int rank_;
  int size_;
  int round_ = 0;
};

}  // namespace

std::shared_ptr<Store> open_store(const std::string& host, int port, Descriptor listener, Seconds timeout) {
  c10d::TCPStoreOptions options;
  options.port = static_cast<uint16_t>(port);
  options.isServer = static_cast<bool>(listener);
  options.waitWorkers = false;
  options.timeout = std::chrono::ceil<std::chrono::milliseconds>(timeout);
  if (listener) {
    options.masterListenFd = listener.release();
  } else {
    connect_to(host, port, timeout);  // The store's own retries are slow, and end in a backtrace.
  }
  // Where there is no name server, as in a container without a network, the store warns that it cannot name its peer.
  constexpr int kWarnings = 1, kErrors = 2;
  const int level = FLAGS_caffe2_log_level;
  const auto restore = c10::make_scope_exit([level] { FLAGS_caffe2_log_level = level; });
  if (level == kWarnings) FLAGS_caffe2_log_level = kErrors;
  return std::make_shared<Store>(Store{c10::make_intrusive<c10d::TCPStore>(host, options)});
}

std::shared_ptr<Store> with_prefix(const Store& store, const std::string& prefix) {
  return std::make_shared<Store>(Store{c10::make_intrusive<c10d::PrefixStore>(prefix, store.keys)});
}

/// Each rank leaves a new token, and rank 0 answers under it. An answer to a stale token reaches nobody.
std::shared_ptr<Store> with_fresh_prefix(const Store& store, int rank, int size, Seconds timeout) {
  constexpr const char* kAllJoined = "all joined";
  std::random_device random;
  const std::string token = concat("lockstep/", std::hex, random(), '-', random());
  const auto greeting = [](int from) { return concat("lockstep/greeting/", from); };
  c10d::Store& keys = *store.keys;
  if (rank != 0) {
    keys.set(greeting(rank), token);
    if (!poll_until([&] { return keys.check({token}); }, timeout)) fail(did_not_join({0}, size, timeout));
    const std::string prefix = keys.get_to_str(token);
    keys.set(concat(prefix, "/has ", rank), "yes");
    if (!poll_until([&] { return keys.check({prefix + "/verdict"}); }, timeout + Seconds(1)))
      fail(did_not_join({0}, size, timeout));
    if (const std::string verdict = keys.get_to_str(prefix + "/verdict"); verdict != kAllJoined) fail(verdict);
    return with_prefix(store, prefix);
  }
  std::vector<int> missing(size - 1);
  std::iota(missing.begin(), missing.end(), 1);
  const auto answer = [&] {
    std::erase_if(missing, [&](int other) { return keys.check({concat(token, "/has ", other)}); });
    for (const int other : missing) {
      if (keys.check({greeting(other)})) keys.set(keys.get_to_str(greeting(other)), token);
    }
    return missing.empty();
  };
  const std::string verdict = poll_until(answer, timeout) ? kAllJoined : did_not_join(missing, size, timeout);
  keys.set(token + "/verdict", verdict);
  if (verdict != kAllJoined) fail(verdict);
  return with_prefix(store, token);
}

std::unique_ptr<Rendezvous> make_store_rendezvous(std::shared_ptr<Store> store, int rank, int size) {
  return std::make_unique<StoreRendezvous>(std::move(store), rank, size);
}

}  // namespace lockstep::detail
