#include <lockstep/distributed/backends/yield.h>

#include <algorithm>
#include <ctime>
#include <thread>

namespace lockstep::detail {
namespace {

constexpr std::chrono::microseconds kTimeSlice{600};

std::chrono::nanoseconds processor_time_used() {
  timespec used{};
  clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &used);
  return std::chrono::seconds(used.tv_sec) + std::chrono::nanoseconds(used.tv_nsec);
}

}  // namespace

void YieldRests::record(Clock::time_point start, Clock::time_point end, Clock::duration own_time) {
  constexpr Clock::duration kShortestRest = std::chrono::milliseconds(2);
  constexpr Clock::duration kLongestRest = std::chrono::milliseconds(500);
  constexpr std::chrono::milliseconds kSoon{20};
  if (end - start - own_time <= kTimeSlice) return;
  rest_ = start - resumes_ < kSoon ? std::clamp(4 * rest_, kShortestRest, kLongestRest) : kShortestRest;
  resumes_ = end + rest_;
}

bool yield_own_core() {
  thread_local YieldRests rests;
  const YieldRests::Clock::time_point start = YieldRests::Clock::now();
  if (rests.is_resting(start)) return false;
  const std::chrono::nanoseconds used = processor_time_used();
  std::this_thread::yield();
  const YieldRests::Clock::time_point end = YieldRests::Clock::now();
  // Reading the process's clock is a system call, which a short yield can do without.
  if (end - start > kTimeSlice) rests.record(start, end, processor_time_used() - used);
  return true;
}

}  // namespace lockstep::detail
