#include <lockstep/distributed/backends/yield.h>

#include <algorithm>
#include <chrono>
#include <ctime>
#include <thread>

namespace lockstep::detail {
namespace {

std::chrono::nanoseconds processor_time_used() {
  timespec used{};
  clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &used);
  return std::chrono::seconds(used.tv_sec) + std::chrono::nanoseconds(used.tv_nsec);
}

}  // namespace

bool yield_own_core() {
  using std::chrono::steady_clock;
  constexpr std::chrono::microseconds kTimeSlice{600};
  constexpr steady_clock::duration kShortestRest = std::chrono::milliseconds(2);
  constexpr steady_clock::duration kLongestRest = std::chrono::milliseconds(500);
  thread_local steady_clock::time_point resumes;
  thread_local steady_clock::duration rest = kShortestRest;

  const steady_clock::time_point before = steady_clock::now();
  if (before < resumes) return false;
  const std::chrono::nanoseconds used = processor_time_used();
  std::this_thread::yield();
  const steady_clock::time_point after = steady_clock::now();
  if (after - before > kTimeSlice && after - before - (processor_time_used() - used) > kTimeSlice) {
    // The rests grow while the other process stays, so that one that only passed by costs little.
    constexpr std::chrono::milliseconds kSoon{20};
    rest = before - resumes < kSoon ? std::min(4 * rest, kLongestRest) : kShortestRest;
    resumes = after + rest;
  }
  return true;
}

}  // namespace lockstep::detail
