#include <lockstep/handlers/monitor/monitor.h>

#include <thread>

#include <lockstep/engine/engine.h>
#include <lockstep/trackers/forward_statistics.h>

#include "loggers/recorder.h"

namespace lockstep::testing {
namespace {

using namespace std::chrono_literals;
using monitor::Aggregation;

/// A statistic whose window ends when the test says so.
struct SteppedStat : monitor::Stat<int64_t> {
  using Stat::Stat;

  [[nodiscard]] uint64_t currentWindowId() const override { return window; }

  uint64_t window = 1;
};

TEST(Monitor, SubscriptionsGetTypedEventsWhileTheyLive) {
  std::vector<monitor::Event> events;
  const monitor::EventData data{{"text", "a"}, {"real", 0.5}, {"count", int64_t{3}}, {"flag", true}};
  const auto before = std::chrono::system_clock::now();
  {
    const monitor::Subscription throwing([](const auto&) { throw Error("on purpose"); });
    monitor::Subscription kept([&](const auto& event) { events.push_back(event); });
    const monitor::Subscription moved = std::move(kept);
    monitor::log_event("data.skipped", data);
  }
  monitor::log_event("unheard");
  ASSERT_EQ(events.size(), 1U);
  EXPECT_EQ(events[0].name, "data.skipped");
  EXPECT_EQ(events[0].data, data);
  EXPECT_GE(events[0].timestamp, before);
}

TEST(Monitor, ACappedStatisticIgnoresSamplesUntilItsWindowEnds) {
  std::vector<monitor::EventData> reports;
  const monitor::Subscription subscription([&](const auto& event) { reports.push_back(event.data); });
  SteppedStat stat("s", {Aggregation::SUM, Aggregation::COUNT}, 1h, 3);
  for (const int sample : {1, 2, 3, 100}) stat.add(sample);
  EXPECT_EQ(reports, (std::vector<monitor::EventData>{{{"s.sum", int64_t{6}}, {"s.count", int64_t{3}}}}));
  EXPECT_EQ(stat.count(), 0);
  ++stat.window;
  stat.add(4);
  EXPECT_EQ(stat.count(), 1);
}

TEST(Monitor, AStatisticReportsWhenItsWindowEnds) {
  SteppedStat stat("s", {Aggregation::MEAN, Aggregation::MIN, Aggregation::MAX}, 1h);
  for (const int sample : {2, 9, 4}) stat.add(sample);
  ++stat.window;
  stat.add(100);
  EXPECT_EQ(stat.get().at(Aggregation::MEAN), 5);
  EXPECT_EQ(stat.get().at(Aggregation::MIN), 2);
  EXPECT_EQ(stat.get().at(Aggregation::MAX), 9);
}

TEST(Monitor, WaitCountersOfOneNameShareTheirTotals) {
  monitor::WaitCounter counter("test.wait");
  const monitor::WaitTotals before = counter.totals();
  const auto start = std::chrono::steady_clock::now();
  auto wait = counter.start();
  EXPECT_EQ(counter.totals().active, 1);
  std::thread([] { monitor::WaitCounter("test.wait").start().stop(); }).join();
  wait.stop();
  const monitor::WaitTotals after = monitor::wait_totals().at("test.wait");
  EXPECT_EQ(after.count - before.count, 2);
  EXPECT_EQ(after.active, 0);
  EXPECT_GT(after.time, before.time);
  EXPECT_LE(after.time - before.time, 2 * (std::chrono::steady_clock::now() - start));
}

TEST(Monitor, StatisticsAreForwardedToALogger) {
  const Recorded log;
  const monitor::ForwardStatistics forward(log.logger);
  SteppedStat stat("s", {Aggregation::SUM, Aggregation::COUNT}, 1h, 5);
  for (int sample = 0; sample < 10; ++sample) stat.add(sample);
  monitor::log_event("other", {{"x", 1.0}});
  EXPECT_EQ(log.series(), (std::map<std::string, Series>{{"s.sum", {{1, 10}}}, {"s.count", {{1, 5}}}}));
}

TEST(Monitor, ForwardedStatisticsTakeAnEnginesIteration) {
  const Recorded log;
  SteppedStat stat("s", {Aggregation::SUM}, 1h, 3);
  Engine<int> engine([&](int sample) { stat.add(sample); });
  engine.attach(monitor::ForwardStatistics(log.logger));
  engine.run(std::vector{1, 2, 3, 4});
  EXPECT_EQ(log.series().at("s.sum"), (Series{{3, 6}}));
}

}  // namespace
}  // namespace lockstep::testing
