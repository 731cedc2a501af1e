#include <lockstep/distributed/gpu/placement.h>

#include "simulated_gpu/parts.h"
#include "support/testing.h"

namespace lockstep::testing {
namespace {

using detail::choose_device;

TEST(Placement, ARankTakesTheGpuOfItsLocalRankOrTheOnlyOneItSees) {
  const auto index = [](int visible, int local_rank) {
    return choose_device({}, simulated::make_platform(visible).get(), local_rank).index();
  };
  EXPECT_EQ(index(1, 3), 0);
  EXPECT_EQ(index(4, 3), 3);
  EXPECT_EQ(index(2, 3), 1);
  EXPECT_EQ(choose_device({.device = DeviceKind::Cpu}, simulated::make_platform(4).get(), 3), at::kCPU);
  EXPECT_EQ(choose_device({}, simulated::make_platform(0).get(), 0), at::kCPU);
  EXPECT_EQ(choose_device({}, nullptr, 0), at::kCPU);
}

TEST(Placement, SaysWhatIsMissing) {
  const auto none = simulated::make_platform(0);
  for (const WorldOptions& options :
       {WorldOptions{.backend = Backend::Nccl}, WorldOptions{.device = DeviceKind::Cuda}}) {
    EXPECT_TRUE(throws([&] { choose_device(options, nullptr, 0); }, {"built without CUDA"}));
    EXPECT_TRUE(throws([&] { choose_device(options, none.get(), 0); }, {"no GPU is visible"}));
  }
  EXPECT_TRUE(throws([&] { choose_device({.backend = Backend::Nccl, .device = DeviceKind::Cpu}, none.get(), 0); },
                     {"--device cpu"}));
  detail::check_gpus_differ({"a", "b"});
  EXPECT_TRUE(
      throws([] { detail::check_gpus_differ({"a", "b", "c", "b"}); }, {"rank 1, rank 3 would share one GPU (b)"}));
}

TEST(Placement, ADriverThatDoesNotWorkIsRefusedUnlessTheCpuIsChosen) {
  const auto broken = simulated::make_platform(0, "the driver is too old");
  EXPECT_TRUE(throws([&] { choose_device({}, broken.get(), 1); }, {"the driver is too old", "--device cpu"}));
  EXPECT_EQ(choose_device({.device = DeviceKind::Cpu}, broken.get(), 1), at::kCPU);
}

}  // namespace
}  // namespace lockstep::testing
