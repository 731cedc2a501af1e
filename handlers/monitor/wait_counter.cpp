#include <lockstep/handlers/monitor/wait_counter.h>

#include <atomic>
#include <mutex>

namespace lockstep::monitor {
namespace {

using Clock = std::chrono::steady_clock;

struct Tally {
  std::atomic<int64_t> count = 0;
  std::atomic<Clock::rep> ticks = 0;
  std::atomic<int64_t> active = 0;
};

class Backend final : public c10::monitor::detail::WaitCounterBackendIf {
 public:
  explicit Backend(Tally& tally) : tally_(tally) {}

  intptr_t start(Clock::time_point now) noexcept override {
    ++tally_.active;
    return now.time_since_epoch().count();
  }

  void stop(Clock::time_point now, intptr_t started) noexcept override {
    tally_.ticks += now.time_since_epoch().count() - started;
    ++tally_.count;
    --tally_.active;
  }

 private:
  Tally& tally_;
};

/// LibTorch keeps no totals. It reports each wait to the back ends that were registered when the counter was made.
class Tallies final : public c10::monitor::detail::WaitCounterBackendFactoryIf {
 public:
  /// LibTorch owns it, and never frees it.
  static Tallies& registered() {
    static Tallies* const instance = [] {
      auto owned = std::make_unique<Tallies>();
      Tallies* const address = owned.get();
      c10::monitor::detail::registerWaitCounterBackend(std::move(owned));
      return address;
    }();
    return *instance;
  }

  std::unique_ptr<c10::monitor::detail::WaitCounterBackendIf> create(std::string_view name) noexcept override {
    const std::scoped_lock lock(mutex_);
    return std::make_unique<Backend>(tallies_[std::string(name)]);
  }

  std::map<std::string, WaitTotals> read() {
    const std::scoped_lock lock(mutex_);
    std::map<std::string, WaitTotals> totals;
    for (const auto& [name, tally] : tallies_) totals[name] = {tally.count, Clock::duration(tally.ticks), tally.active};
    return totals;
  }

 private:
  std::mutex mutex_;
  std::map<std::string, Tally> tallies_;
};

c10::monitor::WaitCounterHandle counted_handle(std::string_view name) {
  Tallies::registered();
  return c10::monitor::WaitCounterHandle(name);
}

}  // namespace

WaitCounter::WaitCounter(std::string_view name) : name_(name), handle_(counted_handle(name)) {}

WaitTotals WaitCounter::totals() const {
  return wait_totals()[name_];
}

std::map<std::string, WaitTotals> wait_totals() {
  return Tallies::registered().read();
}

}  // namespace lockstep::monitor
