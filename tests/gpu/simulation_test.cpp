// The simulated GPU must see the mistakes that it is there for.

#include <thread>

#include <ATen/Context.h>
#include <ATen/ops/conv2d.h>
#include <ATen/ops/dropout.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/scaled_dot_product_attention.h>

#include <lockstep/core/autocast.h>
#include <lockstep/core/generators.h>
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

TEST(Simulation, ShowsWhatAttentionWasGiven) {
  SKIP_UNLESS_SIMULATED();
  static_cast<void>(simulated::take_attentions());
  const at::Tensor states = on_device(seeded({1, 2, 4, 8}, 1));
  const Autocast autocast(world().device(), Precision::BFloat16);
  const at::Tensor masked =
      at::scaled_dot_product_attention(states, states, states, on_device(at::ones({4, 4}, at::kBool).tril()));
  EXPECT_TRUE(close(masked, at::scaled_dot_product_attention(states, states, states, {}, 0, true)));
  EXPECT_EQ(simulated::take_attentions(),
            (std::vector<std::string>{"bfloat16[1, 2, 4, 8], mask bool[4, 4]", "bfloat16[1, 2, 4, 8], causal"}));
}

// The rest also run on a real GPU, where they check what the simulation assumes.

TEST(Simulation, HasCudasAutocast) {
  const at::Tensor wide = on_device(seeded({4, 4}, 1));
  const Autocast autocast(world().device(), Precision::Float16);
  const at::Tensor narrow = wide.mm(wide);
  for (const at::Tensor& result : {narrow, narrow.relu(), narrow.addcmul(narrow, narrow), narrow.sum(at::kHalf)})
    EXPECT_EQ(result.scalar_type(), at::kHalf);
  for (const at::Tensor& result : {narrow.pow(2), narrow.softmax(0), narrow.sum(), narrow.addcmul(narrow, wide)})
    EXPECT_EQ(result.scalar_type(), at::kFloat);
}

TEST(Simulation, RoundsOtherwiseThanTheCpuButAlikeEachTime) {
  const at::Tensor values = seeded({64, 64}, 1);
  const std::vector<std::function<at::Tensor(const at::Tensor&)>> functions{
      [](const at::Tensor& x) { return x.sum(1); }, [](const at::Tensor& x) { return x.tanh(); },
      [](const at::Tensor& x) { return x.div(3); }};
  for (const auto& function : functions) {
    EXPECT_FALSE(close(function(on_device(values)), function(values)));
    EXPECT_TRUE(close(function(on_device(values)), function(values), 1e-5));
    EXPECT_TRUE(close(function(on_device(values)), function(on_device(values))));
  }
}

TEST(Simulation, ConvolvesInTf32IfThatIsAllowed) {
  const at::Tensor images = seeded({8, 32, 8, 8}, 1);
  const at::Tensor kernel = seeded({32, 32, 3, 3}, 2);
  const auto is_within = [&](double tolerance) {
    return close(at::conv2d(on_device(images), on_device(kernel)), at::conv2d(images, kernel), tolerance);
  };
  EXPECT_TRUE(is_within(5e-4));
  at::globalContext().setAllowTF32CuDNN(true);
  EXPECT_TRUE(is_within(0.05));
  EXPECT_TRUE(!simulated::is_active() || !is_within(5e-4));  // cuDNN is free to do without.
}

TEST(Simulation, DropoutDrawsFromTheGpusGenerator) {
  const at::Tensor host = detail::generator_state(at::kCPU);
  const at::Tensor own = detail::generator_state(world().device());
  static_cast<void>(at::dropout(at::ones({8}, world().device()), 0.5, true));
  EXPECT_TRUE(detail::generator_state(at::kCPU).equal(host));
  EXPECT_FALSE(detail::generator_state(world().device()).equal(own));
}

}  // namespace
}  // namespace lockstep::testing
