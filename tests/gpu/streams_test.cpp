// Timers, uploads and the dataflow benchmark on a device that runs behind the host.

#include <ranges>

#include <ATen/ops/arange.h>
#include <ATen/ops/ones.h>

#include <lockstep/engine/data/data_loader.h>
#include <lockstep/engine/dataflow/benchmark.h>
#include <lockstep/handlers/profiling/profiling.h>

#include "gpu/gpu_testing.h"

namespace lockstep::testing {
namespace {

/// The first call on a real GPU measures its kernel, and waits for it.
class GpuTimers : public ::testing::Test {
  void SetUp() override {
    if (!simulated::is_active() && world().size() > 1 && world().backend() != Backend::Nccl) {
      GTEST_SKIP() << "the ranks may be taking turns on one GPU";
    }
    keep_gpu_busy(0);
  }
};

TEST_F(GpuTimers, TheDeviceTimerMeasuresQueuedWork) {
  DeviceTimer on_gpu(world().device());
  DeviceTimer on_host(at::kCPU);
  EXPECT_TRUE(on_gpu.uses_device_events());
  EXPECT_FALSE(on_host.uses_device_events());
  keep_gpu_busy(30);  // Queued before the start, so it does not count.
  on_gpu.start();
  keep_gpu_busy(50);
  EXPECT_NEAR(on_gpu.stop(), 50, slack_for(50));
}

TEST_F(GpuTimers, TheDeferredTimerDoesNotStallTheStream) {
  DeferredTimer timer(world().device());
  const int64_t waits = simulated::host_waits();
  for (const double milliseconds : {60, 20}) {
    timer.start();
    keep_gpu_busy(milliseconds);
    timer.stop();
  }
  EXPECT_TRUE(timer.take_finished().empty());
  EXPECT_EQ(simulated::host_waits(), waits);
  const std::vector<double> taken = timer.take_all();
  ASSERT_EQ(taken.size(), 2U);
  EXPECT_NEAR(taken[0], 60, slack_for(60));
  EXPECT_NEAR(taken[1], 20, slack_for(20));
}

TEST_F(GpuTimers, TheGpusTimeIsNotBlamedOnTheData) {
  Engine<int> engine(world(), [](int /*batch*/) { keep_gpu_busy(50); });
  engine.time_iterations();
  const Timer& timer = engine.attach(Timer(
      {.pause = Event::IterationCompleted, .resume = Event::IterationStarted, .step = Event::IterationCompleted}));
  const Times& times = engine.run(std::views::iota(0, 4)).times;
  EXPECT_EQ(times.steps, 4);
  EXPECT_NEAR(times.step.count() * 1000 / 4, 50, slack_for(50));
  EXPECT_NEAR(times.fetch.count() * 1000 / 4, 0, slack_for(0));
  EXPECT_NEAR(timer.average().count() * 1000, 50, slack_for(50));
}

TEST_F(GpuTimers, ProfilersChargeQueuedWorkToItsOwnPart) {
  Engine<int> engine(world(), [](int /*batch*/) { keep_gpu_busy(50); });
  engine.on(Event::IterationCompleted, "average", [] { keep_gpu_busy(20); });
  const auto& profiler = engine.attach(HandlersTimeProfiler());
  const Timeline& timeline = engine.attach(Timeline());
  int64_t waits = 0;
  engine.on(Event::IterationStarted.once({1, 4}), [&] { waits = simulated::host_waits() - waits; });
  engine.run(std::views::iota(0, 4));
  EXPECT_EQ(waits, 0);
  for (const ProfileRow& row : profiler.results()) {
    if (row.name == "Total") continue;
    const double expected = row.name == "Processing" ? 50 : row.name == "average" ? 20 : 0;
    EXPECT_NEAR(row.times.mean().count() * 1000, expected, slack_for(expected)) << row.name;
  }
  EXPECT_NEAR(timeline.verdict().overall.compute * 70, 50, slack_for(20));
}

constexpr int64_t kRowElements = 250'000;  // A megabyte.

/// Row i is filled with i.
struct Rows {
  int64_t broken = -1;

  [[nodiscard]] static int64_t size() { return int64_t{4} * world().size(); }
  [[nodiscard]] at::Tensor get(int64_t index) const {
    if (index / world().size() == broken) throw std::runtime_error("bad JPEG");
    return at::ones({kRowElements}).mul(index);
  }
};

TEST(GpuUploads, BatchesArriveInOrderOnWhicheverStreamTakesThem) {
  for (const int workers : {0, 2}) {
    DataLoader loader(world(), Rows(), {.global_batch_size = world().size(), .workers = workers});
    const int64_t waits = simulated::host_waits();
    const int64_t pageable = simulated::pageable_uploads();
    const detail::OnStream aside(detail::side_stream(world().device(), detail::SideStream::Communication));
    std::vector<at::Tensor> means;
    for (const Batch& batch : loader) {
      keep_gpu_busy(5);  // The batch is freed while this and the mean are still queued.
      means.push_back(batch.inputs.mean());
    }
    EXPECT_EQ(simulated::host_waits(), waits);
    EXPECT_EQ(simulated::pageable_uploads(), pageable);
    ASSERT_EQ(means.size(), 4U);
    for (int batch = 0; batch < 4; ++batch) {
      EXPECT_EQ(means[batch].device(), world().device());
      EXPECT_NEAR(means[batch].item<double>(), batch * world().size() + world().rank(), 1e-3);
    }
  }
}

TEST(GpuUploads, ABatchMadeOnTheGpuIsAwaited) {
  struct RowsOnGpu : Rows {
    [[nodiscard]] static at::Tensor get(int64_t index) {
      keep_gpu_busy(10);
      return at::ones({kRowElements}, world().device()).mul(index + 1);
    }
  };
  keep_gpu_busy(0);
  DataLoader loader(world(), RowsOnGpu(), {.global_batch_size = world().size(), .workers = 1});
  const detail::OnStream aside(detail::side_stream(world().device(), detail::SideStream::Communication));
  int64_t index = world().rank();
  for (const Batch& batch : loader) {
    EXPECT_EQ(batch.inputs.min().item<float>(), index + 1);
    index += world().size();
  }
}

TEST(GpuUploads, TheNextBatchIsCopiedWhileThisOneComputes) {
  SKIP_UNLESS_SIMULATED();
  DataLoader loader(world(), Rows(), {.global_batch_size = world().size(), .workers = 1});
  DeviceTimer timer(world().device());
  detail::StreamEvent(world().device()).wait();
  timer.start();
  for (const Batch& batch : loader) {
    keep_gpu_busy(1);
    static_cast<void>(batch.inputs.sum().item<float>());  // Even if the loop waits for each step.
  }
  EXPECT_NEAR(timer.stop(), 4 + simulated::kUploadMillisecondsPerMegabyte, 1e-6);
}

TEST(GpuUploads, AnErrorWaitsForItsOwnBatch) {
  DataLoader loader(world(), Rows{.broken = 2}, {.global_batch_size = world().size(), .workers = 1});
  int delivered = 0;
  EXPECT_TRUE(throws(
      [&] {
        for ([[maybe_unused]] const Batch& batch : loader) ++delivered;
      },
      {"bad JPEG"}));
  EXPECT_EQ(delivered, 2);
}

TEST(GpuUploads, TensorsAreFoundInAnyKindOfBatch) {
  using Named = std::map<std::string, std::pair<at::Tensor, std::string>>;
  const auto collate = [](const std::vector<at::Tensor>& rows) { return Named{{"first", {rows.front(), "text"}}}; };
  DataLoader loader(world(), Rows(), {.global_batch_size = world().size()}, collate);
  EXPECT_EQ((*loader.begin()).at("first").first.device(), world().device());
  EXPECT_TRUE((*loader.detail_on_host().begin()).at("first").first.is_cpu());
  DataLoader on_host(world(), Rows(), {.global_batch_size = world().size(), .upload = false});
  EXPECT_TRUE((*on_host.begin()).inputs.is_cpu());
}

TEST(GpuDataflow, TimesUploadsWithEvents) {
  const DataLoader loader(world(), Rows(), {.global_batch_size = int64_t{4} * world().size()});
  const DataflowReport report = DataflowBenchmark(world(), {.iterations = 5, .compare_pageable = true}).run(loader);
  EXPECT_EQ(report.timer, simulated::is_active() ? "simulated" : "cuda");
  EXPECT_TRUE(holds(report.table(), {"Pageable upload", report.timer + " events"}));
  const DataflowFigures& own = report.ranks.at(world().rank());
  EXPECT_GT(own.upload.median, 0);
  EXPECT_GT(own.pin.median, 0);
  if (!simulated::is_active()) return;
  EXPECT_NEAR(own.upload.median, 4 * simulated::kUploadMillisecondsPerMegabyte, 1e-6);
  EXPECT_NEAR(own.pageable_upload.value().median, 8 * simulated::kUploadMillisecondsPerMegabyte, 1e-6);
  EXPECT_NEAR(own.upload_bytes_per_second, 1e9 / simulated::kUploadMillisecondsPerMegabyte, 1e3);
}

}  // namespace
}  // namespace lockstep::testing
