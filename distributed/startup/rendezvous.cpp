#include <lockstep/distributed/startup/rendezvous.h>

#include <algorithm>
#include <numeric>
#include <thread>

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include <lockstep/core/error.h>
#include <lockstep/distributed/startup/polling.h>
#include <lockstep/distributed/startup/sockets.h>
#include <lockstep/distributed/startup/store.h>
#include <lockstep/torch_internals/log_level.h>

namespace lockstep::detail {
namespace {

std::string did_not_join(const std::vector<int>& missing, int size, Seconds timeout) {
  return concat(name_ranks(missing), " of ", size, " did not join within ", timeout.count(),
                " s. Check that every node has started, with the same master address, port, rank count and secret");
}

class StoreRendezvous final : public Rendezvous {
 public:
  StoreRendezvous(std::shared_ptr<Store> store, int rank, int size)
      : store_(std::move(store)), rank_(rank), size_(size) {}

  std::string consult(const std::string& message, const Judge& judge, Seconds timeout) override {
    ++round_;
    try {
      if (store_->keys->add(key_of(rank_) + "/claims", 1) > 1) {
        give_up(concat("two processes claim to be rank ", rank_,
                       ". Give each node its own node rank, and each job its own port"));
      }
      store_->keys->set(key_of(rank_), message);
      if (rank_ != 0) {
        wait_for({key_of(rank_) + "/reply"}, timeout);
        return store_->keys->get_to_str(key_of(rank_) + "/reply");
      }
      std::vector<std::string> keys(size_);
      for (int rank = 0; rank < size_; ++rank) keys[rank] = key_of(rank);
      wait_for(keys, timeout);
      std::vector<std::string> messages;
      for (const auto& bytes : store_->keys->multiGet(keys)) messages.emplace_back(bytes.begin(), bytes.end());
      const std::vector<std::string> replies = judge(messages);
      for (int rank = 1; rank < size_; ++rank) store_->keys->set(keys[rank] + "/reply", replies[rank]);
      return replies.front();
    } catch (const c10::Error& error) {
      fail("lost the connection to rank 0 while the job was starting: ", error.what_without_backtrace());
    }
  }

 private:
  static constexpr const char* kFailureKey = "failure";

  [[nodiscard]] std::string key_of(int rank) const { return concat("round ", round_, '/', rank); }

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
      if (!store_->keys->check({key_of(rank)})) missing.push_back(rank);
    }
    if (!missing.empty()) give_up(did_not_join(missing, size_, timeout));
    // The last rank has only just come, or rank 0 has frozen since it did.
    if (!poll_until(have_arrived, Seconds(2))) give_up(did_not_join({0}, size_, timeout));
  }

  std::shared_ptr<Store> store_;
  int rank_;
  int size_;
  int round_ = -1;
};

}  // namespace

std::shared_ptr<Store> open_store(const std::string& host, int port, Descriptor listener, Seconds timeout) {
  c10d::TCPStoreOptions options;
  options.port = static_cast<uint16_t>(port);
  options.isServer = static_cast<bool>(listener);
  options.waitWorkers = false;
  options.timeout = std::chrono::ceil<std::chrono::milliseconds>(timeout);
  // The store's own retries are slow, and end in a backtrace.
  std::string reason;
  const auto connects = [&] {
    return static_cast<bool>(try_connect(host, port, std::min(timeout, Seconds(5)), reason));
  };
  if (listener) {
    options.masterListenFd = listener.release();
  } else if (!poll_until(connects, timeout)) {
    fail("could not reach rank 0 at ", quote(host), ", port ", port, ", within ", timeout.count(), " s: ", reason,
         ". Check that it has started, and the master address and port");
  }
  // Where there is no name server, as in a container without a network, the store warns that it cannot name its peer.
  const NoLoggedWarnings quiet;
  return std::make_shared<Store>(Store{c10::make_intrusive<c10d::TCPStore>(host, options)});
}

std::shared_ptr<Store> with_prefix(const Store& store, const std::string& prefix) {
  return std::make_shared<Store>(Store{c10::make_intrusive<c10d::PrefixStore>(prefix, store.keys),
                                       store.secret ? std::optional(store.secret->derive(prefix)) : std::nullopt});
}

/// Each rank leaves a new token, and rank 0 answers under it. An answer to a stale token reaches nobody.
std::shared_ptr<Store> with_fresh_prefix(const Store& store, int rank, int size, Seconds timeout) {
  constexpr const char* kAllJoined = "all joined";
  const std::string token = "lockstep/" + random_token();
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
  if (verdict == kAllJoined) return with_prefix(store, token);
  std::this_thread::sleep_for(Seconds(0.5));  // The others may have to read it from our store.
  fail(verdict);
}

std::unique_ptr<Rendezvous> make_store_rendezvous(std::shared_ptr<Store> store, int rank, int size) {
  return std::make_unique<StoreRendezvous>(std::move(store), rank, size);
}

}  // namespace lockstep::detail
