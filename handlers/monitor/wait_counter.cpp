#include <lockstep/handlers/monitor/wait_counter.h>

namespace lockstep::monitor {
namespace {

c10::monitor::WaitCounterHandle counted_handle(std::string_view name) {
  wait_totals();  // Only counters that are made after its first call count.
  return c10::monitor::WaitCounterHandle(name);
}

}  // namespace

WaitCounter::WaitCounter(std::string_view name) : name_(name), handle_(counted_handle(name)) {}

WaitTotals WaitCounter::totals() const {
  return wait_totals()[name_];
}

}  // namespace lockstep::monitor
