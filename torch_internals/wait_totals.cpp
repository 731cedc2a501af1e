#include <lockstep/torch_internals/wait_totals.h>

#include <atomic>
#include <mutex>

#include <c10/util/WaitCounter.h>

namespace lockstep::monitor {
namespace {

using Clock = std::chrono::steady_clock;

struct Waits {
  std::atomic<int64_t> count = 0;
  std::atomic<Clock::rep> ticks = 0;
  std::atomic<int64_t> active = 0;
};

class Backend final : public c10::monitor::detail::WaitCounterBackendIf {
 public:
  explicit Backend(Waits& waits) : waits_(waits) {}

  intptr_t start(Clock::time_point now) noexcept override {
    ++waits_.active;
    return now.time_since_epoch().count();
  }

  void stop(Clock::time_point now, intptr_t started) noexcept override {
    waits_.ticks += now.time_since_epoch().count() - started;
    ++waits_.count;
    --waits_.active;
  }

 private:
  Waits& waits_;
};

/// LibTorch keeps no totals. It reports each wait to the back ends that were registered when the counter was made.
class WaitRegistry final : public c10::monitor::detail::WaitCounterBackendFactoryIf {
 public:
  /// LibTorch owns it, and never frees it.
  static WaitRegistry& registered() {
    static WaitRegistry* const instance = [] {
      auto owned = std::make_unique<WaitRegistry>();
      WaitRegistry* const address = owned.get();
      c10::monitor::detail::registerWaitCounterBackend(std::move(owned));
      return address;
    }();
    return *instance;
  }

  std::unique_ptr<c10::monitor::detail::WaitCounterBackendIf> create(std::string_view name) noexcept override {
    const std::scoped_lock lock(mutex_);
    return std::make_unique<Backend>(waits_by_name_[std::string(name)]);
  }

  std::map<std::string, WaitTotals> read() {
    const std::scoped_lock lock(mutex_);
    std::map<std::string, WaitTotals> totals;
    for (const auto& [name, waits] : waits_by_name_)
      totals[name] = {waits.count, Clock::duration(waits.ticks), waits.active};
    return totals;
  }

 private:
  std::mutex mutex_;
  std::map<std::string, Waits> waits_by_name_;
};

}  // namespace

std::map<std::string, WaitTotals> wait_totals() {
  return WaitRegistry::registered().read();
}

}  // namespace lockstep::monitor
