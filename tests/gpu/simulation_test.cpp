// The simulated GPU must see the mistakes that it is there for.

#include <thread>

#include <ATen/ops/empty.h>
#include <ATen/ops/ones.h>

#include <lockstep/core/stream.h>

#include "gpu/gpu_testing.h"

namespace lockstep::testing {
namespace {

using detail::OnStream;
using detail::StreamEvent;

c10::Stream other_stream() {
  return detail::side_stream(world().device(), detail::SideStream::Upload);
}

std::string faults() {
  return detail::join(simulated::take_faults(), "\n");
}

TEST(Simulation, SeesAMissingWait) {
  SKIP_UNLESS_SIMULATED();
  for (const bool waits : {true, false}) {
    const at::Tensor values = at::ones({4}, world().device());
    const StreamEvent written(world().device());
    const OnStream aside(other_stream());
    if (waits) written.hold_current_stream();
    EXPECT_EQ(values.sum().item<float>(), 4);
    EXPECT_EQ(holds(faults(), {"a missing wait", "reads on stream"}), !waits);
  }
}

TEST(Simulation, SeesAMissingRecordStream) {
  SKIP_UNLESS_SIMULATED();
  for (const bool records : {true, false}) {
    at::Tensor values = at::ones({4}, world().device());
    const StreamEvent written(world().device());
    const OnStream aside(other_stream());
    written.hold_current_stream();
    static_cast<void>(values.sum());
    if (records) detail::note_use(values, other_stream());
    values.reset();
    EXPECT_EQ(holds(faults(), {"a missing recordStream"}), !records);
  }
}

TEST(Simulation, DeliversADownloadOnlyAfterAWait) {
  SKIP_UNLESS_SIMULATED();
  const at::Tensor host = at::empty({}, at::TensorOptions().pinned_memory(true));
  host.copy_(at::ones({}, world().device()), /*non_blocking=*/true);
  EXPECT_TRUE(host.isnan().item<bool>());
  const int64_t waits = simulated::host_waits();
  StreamEvent(world().device()).wait();
  EXPECT_EQ(host.item<float>(), 1);
  EXPECT_EQ(simulated::host_waits(), waits + 1);
}

TEST(Simulation, SeesAThreadOnTheWrongGpu) {
  SKIP_UNLESS_SIMULATED();
  std::thread([] { static_cast<void>(StreamEvent(world().device())); }).join();
  EXPECT_EQ(holds(faults(), {"touched GPU 0"}), world().device().index() != 0);
}

}  // namespace
}  // namespace lockstep::testing
