#include <lockstep/torch_internals/host_copy.h>

#include <lockstep/engine/data/upload.h>

#include "simulated_gpu/simulated_gpu.h"
#include "support/testing.h"

namespace lockstep::testing {
namespace {

TEST(RanksHostCopy, FollowsViewsAndEndsWithAnyWrite) {
  const at::Tensor source = seeded({4, 3}, 1);
  const auto uploaded = [&] { return upload(source, world().device()); };
  const int64_t waits = simulated::host_waits();
  EXPECT_TRUE(close(detail::host_copy_of(uploaded().slice(0, 1).t()), source.slice(0, 1).t()));
  EXPECT_EQ(simulated::host_waits(), waits);

  const at::Tensor edited = uploaded();
  edited[0].zero_();
  const at::Tensor replaced = uploaded();
  replaced.set_data(uploaded().neg());
  const at::Tensor summed = uploaded();
  world().all_reduce(summed);
  for (const at::Tensor& changed : {edited, edited.variable_data(), replaced, summed, uploaded().view(at::kInt)}) {
    const at::Tensor copy = detail::host_copy_of(changed);
    EXPECT_TRUE(!copy.defined() || close(copy, changed.cpu()));
  }
}

}  // namespace
}  // namespace lockstep::testing
