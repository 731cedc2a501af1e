#include <lockstep/distributed/startup/sealed_store.h>

#include <lockstep/core/error.h>
#include <lockstep/distributed/startup/polling.h>
#include <lockstep/distributed/startup/store.h>

namespace lockstep::detail {
namespace {

/// Each key is replaced by its signature, and each value is sealed for that key alone. Counters stay open, since the
/// server adds to them.
class SealedStore final : public c10d::Store {
 public:
  using Bytes = std::vector<uint8_t>;
  using Keys = std::vector<std::string>;

  SealedStore(c10::intrusive_ptr<c10d::Store> open, Secret secret)
      : open_(std::move(open)), secret_(std::move(secret)) {}

  c10::intrusive_ptr<c10d::Store> clone() override { return c10::make_intrusive<SealedStore>(open_->clone(), secret_); }

  void set(const std::string& key, const Bytes& value) override {
    open_->set(hide(key), secret_.derive(key).seal(value));
  }

  Bytes get(const std::string& key) override { return unseal(key, open_->get(hide(key))); }

  std::vector<Bytes> multiGet(const Keys& keys) override {
    std::vector<Bytes> values = open_->multiGet(hide(keys));
    for (size_t i = 0; i < keys.size(); ++i) values.at(i) = unseal(keys[i], values.at(i));
    return values;
  }

  int64_t add(const std::string& key, int64_t value) override { return open_->add(hide(key), value); }
  bool deleteKey(const std::string& key) override { return open_->deleteKey(hide(key)); }
  bool check(const Keys& keys) override { return open_->check(hide(keys)); }
  int64_t getNumKeys() override { return open_->getNumKeys(); }
  void wait(const Keys& keys) override { open_->wait(hide(keys)); }
  void wait(const Keys& keys, const std::chrono::milliseconds& timeout) override { open_->wait(hide(keys), timeout); }
  [[nodiscard]] const std::chrono::milliseconds& getTimeout() const noexcept override { return open_->getTimeout(); }
  void setTimeout(const std::chrono::milliseconds& timeout) override { open_->setTimeout(timeout); }

 private:
  [[nodiscard]] std::string hide(const std::string& key) const { return secret_.sign("key " + key); }

  [[nodiscard]] Keys hide(Keys keys) const {
    for (std::string& key : keys) key = hide(key);
    return keys;
  }

  [[nodiscard]] Bytes unseal(const std::string& key, const Bytes& bytes) const {
    std::optional<Bytes> value = secret_.derive(key).unseal(bytes);
    if (!value) fail("a process without this job's secret has written to rank 0's store. Keep it from the master port");
    return *std::move(value);
  }

  c10::intrusive_ptr<c10d::Store> open_;
  Secret secret_;
};

}  // namespace

std::shared_ptr<Store> sealed(const Store& store, const Secret& secret) {
  return std::make_shared<Store>(
      Store{c10::make_intrusive<SealedStore>(store.keys, secret.derive("store")), secret.derive("pairs")});
}

/// It is only for the message's sake, so no rank waits long for a rank 0 that is late at a launcher's store.
void compare_secrets(const Store& store, const std::optional<Secret>& secret, int rank) {
  const std::string key = "lockstep/secret";
  const std::string none = "none";
  const std::string own = secret ? secret->sign(key) : none;
  if (rank == 0) return store.keys->set(key, own);
  if (!poll_until([&] { return store.keys->check({key}); }, Seconds(2))) return;
  const std::string first = store.keys->get_to_str(key);
  if (first == own) return;
  fail("rank 0 has ", first == none ? "no secret" : "a secret", ", and rank ", rank, " has ",
       !secret         ? "none"
       : first == none ? "one"
                       : "another",
       ". Give all ranks the same ", kSecretVariable, ", and each job its own port");
}

}  // namespace lockstep::detail
