#include <atomic>
#include <future>
#include <thread>

#include <ATen/ops/ones.h>
#include <ATen/ops/rand.h>
#include <c10/util/WaitCounter.h>

#include <lockstep/core/generators.h>
#include <lockstep/core/stream.h>
#include <lockstep/torch_internals/log_level.h>
#include <lockstep/torch_internals/operator_hook.h>
#include <lockstep/torch_internals/wait_totals.h>

#include "support/testing.h"

namespace lockstep::testing {
namespace {

thread_local int hooked_operators = 0;

void count_hooked_operator() {
  ++hooked_operators;
}

TEST(TorchInternalsProcess, AnOperatorHookIsSwitchedForAllThreadsWhileTheyCompute) {
  auto& hook = detail::OperatorHook<count_hooked_operator>::installed();
  const auto is_hooked = [] {
    hooked_operators = 0;
    at::ones({2});
    return hooked_operators > 0;
  };
  EXPECT_FALSE(is_hooked());
  std::atomic<bool> is_done = false;
  std::atomic<bool> other_is_hooked = false;
  [[maybe_unused]] const std::future<void> other = std::async(std::launch::async, [&] {
    while (!is_done) other_is_hooked = is_hooked();
  });
  const auto other_becomes = [&](bool wanted) {
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(10);
    while (other_is_hooked != wanted && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
    return other_is_hooked == wanted;
  };
  for (int round = 0; round < 10 && !HasFailure(); ++round) {
    hook.turn_on();
    hook.turn_on();
    hook.turn_off();
    EXPECT_TRUE(is_hooked() && other_becomes(true));
    hook.turn_off();
    EXPECT_TRUE(!is_hooked() && other_becomes(false));
  }
  is_done = true;
  EXPECT_FALSE(at::getStepCallbacksUnlessEmpty(at::RecordScope::FUNCTION)) << "operators still take the slow path";
}

TEST(TorchInternalsProcess, LibTorchsWarningsCanBeKeptOutOfItsLog) {
  const std::string printed = warnings_of([] {
    {
      const detail::NoLoggedWarnings quiet;
      LOG(WARNING) << "a hidden warning";
      LOG(ERROR) << "an error";
    }
    LOG(WARNING) << "a later warning";
  });
  EXPECT_TRUE(holds(printed, {"an error", "a later warning"}));
  EXPECT_FALSE(holds(printed, {"a hidden warning"}));
}

TEST(TorchInternalsProcess, ANewGeneratorDrawsAsTheDefaultOneDoesAndLeavesItAlone) {
  const detail::KeepGenerators keep(at::kCPU);
  detail::seed_generator(at::kCPU, 7);
  const at::Tensor drawn = at::rand({5}, detail::new_generator(7));
  EXPECT_EQ(detail::generator_seed(at::kCPU), 7U);
  EXPECT_TRUE(close(at::rand({5}), drawn));
}

TEST(TorchInternalsProcess, LibTorchsWaitCountersReportToOurTotals) {
  const auto totals = [] { return monitor::wait_totals()["torch_internals.wait"]; };
  const int64_t before = totals().count;
  c10::monitor::WaitCounterHandle counter("torch_internals.wait");
  auto wait = counter.start();
  EXPECT_EQ(totals().active, 1);
  wait.stop();
  EXPECT_EQ(totals().active, 0);
  EXPECT_EQ(totals().count, before + 1);
}

TEST(TorchInternalsDevice, WorkMovesToASideStreamAndBack) {
  const at::Device device = world().device();
  if (device.is_cpu()) GTEST_SKIP() << "the CPU has no streams";
  const c10::Stream own = detail::current_stream(device);
  const at::Tensor tensor = on_device(at::ones({2}));
  {
    const detail::OnSideStream aside(device, detail::SideStream::Upload);
    EXPECT_NE(detail::current_stream(device), own);
    EXPECT_NE(detail::current_stream(device), detail::side_stream(device, detail::SideStream::Communication));
    tensor.add_(1);
    detail::note_use(tensor, detail::current_stream(device));
  }
  EXPECT_EQ(detail::current_stream(device), own);
  EXPECT_TRUE(close(tensor.cpu(), at::ones({2}).mul(2)));
}

}  // namespace
}  // namespace lockstep::testing
