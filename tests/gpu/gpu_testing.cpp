#include <ATen/Context.h>
#include <ATen/ops/ones.h>

#include <lockstep/core/stream.h>

#include "gpu/gpu_testing.h"

namespace lockstep::testing {
namespace {

class OnGpu final : public ::testing::EmptyTestEventListener {
  /// Otherwise a comparison with the CPU would need a tolerance of several thousandths.
  void OnTestStart(const ::testing::TestInfo& /*test*/) override { at::globalContext().setAllowTF32CuDNN(false); }

  void OnTestEnd(const ::testing::TestInfo& /*test*/) override {
    for (const std::string& fault : simulated::take_faults()) ADD_FAILURE() << fault;
  }
};

const bool kIsSetUp = [] {
  ::testing::UnitTest::GetInstance()->listeners().Append(new OnGpu);
  return needs_gpu = true;
}();

void multiply(int64_t times) {
  const at::Tensor matrix = at::ones({2048, 2048}, world().device());
  for (int64_t i = 0; i < times; ++i) static_cast<void>(matrix.mm(matrix));
}

/// By the host's clock, so that it is a reference for the timers.
double milliseconds_per_product() {
  constexpr int64_t kProducts = 100;
  multiply(kProducts);
  detail::StreamEvent(world().device()).wait();
  const auto start = std::chrono::steady_clock::now();
  multiply(kProducts);
  detail::StreamEvent(world().device()).wait();
  return Seconds(std::chrono::steady_clock::now() - start).count() * 1000 / kProducts;
}

}  // namespace

void keep_gpu_busy(double milliseconds) {
  if (simulated::is_active()) return simulated::queue_work(milliseconds);
  static const double each = milliseconds_per_product();
  multiply(std::llround(milliseconds / each));
}

}  // namespace lockstep::testing
