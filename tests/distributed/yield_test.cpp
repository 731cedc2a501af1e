#include <lockstep/distributed/backends/yield.h>

#include <sched.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <thread>
#include <utility>

#include <gtest/gtest.h>

namespace lockstep::testing {
namespace {

bool yield_comes_to_be(bool offered) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(20);
  while (std::chrono::steady_clock::now() < deadline) {
    if (detail::yield_own_core() == offered) return true;
  }
  return false;
}

constexpr detail::YieldRests::Clock::time_point kSomeTime{std::chrono::hours(1)};

TEST(Yield, TimeThatGoesToOwnThreadsStartsNoRest) {
  constexpr std::chrono::milliseconds kAway{5};
  detail::YieldRests rests;
  rests.record(kSomeTime, kSomeTime + kAway, kAway);
  EXPECT_FALSE(rests.is_resting(kSomeTime + kAway));
  rests.record(kSomeTime, kSomeTime + kAway, {});
  EXPECT_TRUE(rests.is_resting(kSomeTime + kAway));
}

TEST(Yield, RestsGrowToHalfASecondAndStartOverAfterAQuietTime) {
  detail::YieldRests rests;
  auto now = kSomeTime;
  const auto milliseconds_of_next_rest = [&] {
    const auto start = std::exchange(now, now + std::chrono::milliseconds(3));
    rests.record(start, now, {});
    int milliseconds = 0;
    for (; rests.is_resting(now); now += std::chrono::milliseconds(1)) ++milliseconds;
    return milliseconds;
  };
  for (const int expected : {2, 8, 32, 128, 500, 500}) EXPECT_EQ(milliseconds_of_next_rest(), expected);
  now += std::chrono::seconds(1);
  EXPECT_EQ(milliseconds_of_next_rest(), 2);
}

TEST(Yield, RestsWhileAnotherProcessKeepsTheCore) {
  std::thread([] {
    cpu_set_t core{};
    CPU_SET(sched_getcpu(), &core);
    ASSERT_EQ(sched_setaffinity(0, sizeof(core), &core), 0);
    const pid_t busy = fork();
    ASSERT_GE(busy, 0);
    if (busy == 0) {
      alarm(30);
      for (volatile bool goes_on = true; goes_on;) {
      }
    }
    EXPECT_TRUE(yield_comes_to_be(false));
    kill(busy, SIGKILL);
    waitpid(busy, nullptr, 0);
    EXPECT_TRUE(yield_comes_to_be(true));
  }).join();
}

}  // namespace
}  // namespace lockstep::testing
