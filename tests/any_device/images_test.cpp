#include <ATen/ops/cat.h>

#include <lockstep/data/normalize.h>
#include <lockstep/engine/data/data_loader.h>

#include "support/testing.h"

namespace lockstep::testing {
namespace {

struct NoisyImages {
  [[nodiscard]] int64_t size() const { return 5; }
  [[nodiscard]] ImageSample get(int64_t index) const {
    return {seeded({3, 5, 7}, index).add(1).mul(127).to(at::kByte), index};
  }
};

TEST(RanksImages, StayInBytesUntilTheyAreOnTheDevice) {
  for (const int workers : {0, 2}) {
    const auto normalize = [](const at::Tensor& images) {
      EXPECT_EQ(images.scalar_type(), at::kByte);
      EXPECT_EQ(images.device(), world().device());
      return Normalize({0.5, 0.25, 0}, {2, 0.5, 1})(images);
    };
    int64_t count = 0;
    for (const Batch& batch :
         DataLoader(world(), NoisyImages(), {.global_batch_size = 4, .workers = workers, .on_device = normalize})) {
      EXPECT_EQ(batch.inputs.scalar_type(), at::kFloat);
      for (int64_t row = 0; row < batch.sample_count(); ++row, ++count) {
        const at::Tensor unit = NoisyImages().get(batch.targets[row].item<int64_t>()).image.div(255);
        EXPECT_TRUE(close(batch.inputs[row].cpu().flatten(),
                          at::cat({unit[0].sub(0.5).div(2), unit[1].sub(0.25).mul(2), unit[2]}).flatten(), 1e-6));
      }
    }
    EXPECT_EQ(world().all_reduce(count), 5);
  }
}

}  // namespace
}  // namespace lockstep::testing
