#include <lockstep/distributed/backends/yield.h>

#include <sched.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <thread>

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
