#include <csignal>
#include <ranges>

#include <nlohmann/json.hpp>

#include <lockstep/lockstep.h>

#include "support/models.h"

namespace lockstep::testing {
namespace {

using detail::split;

const Event kHalfway("Halfway");

/// In seconds of its own clock: fetch i takes 1, step i takes i, and each step fires Halfway.
struct Timed {
  Seconds now{0};
  Engine<int> engine{[this](Engine<int>& self, int /*batch*/) {
    now += Seconds(self.state().iteration);
    self.fire(kHalfway);
  }};

  Timed() {
    engine.set_clock([this] { return now; });
  }

  void add(const Triggers& triggers, const std::string& name, double seconds) {
    engine.on(triggers, name, [this, seconds] { now += Seconds(seconds); });
  }

  void run(int64_t epochs) {
    const auto slowly = [this](int batch) {
      now += Seconds(1);
      return batch;
    };
    engine.run(std::views::iota(0, 2) | std::views::transform(slowly), {.max_epochs = epochs});
  }
};

TimeStatistics times_of(const std::vector<ProfileRow>& rows, const std::string& name) {
  const auto found = std::ranges::find(rows, name, &ProfileRow::name);
  if (found == rows.end()) detail::fail("there is no row ", name);
  return found->times;
}

TEST(BasicTimeProfiler, ReportsProcessingDataflowAndEachEventsHandlers) {
  Timed timed;
  const auto& profiler = timed.engine.attach(BasicTimeProfiler());
  timed.add(Event::IterationCompleted, "first", 0.5);
  timed.add(Event::IterationCompleted.once(4), "second", 2);
  timed.add(kHalfway, "inside the step", 10);
  timed.run(3);

  const std::vector<ProfileRow> rows = profiler.results();
  const TimeStatistics processing = times_of(rows, "Processing");
  EXPECT_EQ(processing.total(), Seconds(21));
  EXPECT_EQ(std::pair(processing.min(), processing.min_index()), std::pair(Seconds(1), int64_t{0}));
  EXPECT_EQ(std::pair(processing.max(), processing.max_index()), std::pair(Seconds(6), int64_t{5}));
  EXPECT_EQ(processing.mean(), Seconds(3.5));
  EXPECT_DOUBLE_EQ(processing.deviation().count(), std::sqrt(3.5));
  EXPECT_EQ(times_of(rows, "Dataflow").total(), Seconds(6));
  EXPECT_EQ(times_of(rows, "Halfway").total(), Seconds(60));
  const TimeStatistics completed = times_of(rows, "IterationCompleted");
  EXPECT_EQ(completed.count(), 6);
  EXPECT_EQ(std::pair(completed.max(), completed.max_index()), std::pair(Seconds(2.5), int64_t{3}));
  EXPECT_EQ(times_of(rows, "EpochStarted").count(), 0);
}

TEST(HandlersTimeProfiler, ListsEachHandlerAndNoneOfItsOwn) {
  Timed timed;
  timed.add(Event::EpochCompleted.once(2), "once", 3);
  const auto& profiler = timed.engine.attach(HandlersTimeProfiler());
  timed.engine.attach(BasicTimeProfiler());
  timed.add(Event::IterationCompleted.every(100), "never\n", 1);
  timed.add(kHalfway | Event::Started, "twice", 0.25);
  timed.engine.on(Event::Completed, [] {});
  timed.run(3);

  std::vector<std::string> names;
  for (const ProfileRow& row : profiler.results())
    names.push_back(row.name.substr(0, row.name.find(':')) + ' ' + row.event);
  EXPECT_EQ(names, (std::vector<std::string>{"twice Started", "never\n IterationCompleted", "once EpochCompleted",
                                             "profilers_test.cpp Completed", "twice Halfway", "Total ", "Processing ",
                                             "Dataflow "}));
  const std::vector<ProfileRow> rows = profiler.results();
  EXPECT_EQ(times_of(rows, "once").count(), 1);
  EXPECT_EQ(times_of(rows, "once").deviation(), Seconds(0));
  EXPECT_EQ(times_of(rows, "Total").total(), Seconds(3 + 7 * 0.25));
  const std::vector<std::string> lines = split(profiler.table(), '\n');
  ASSERT_EQ(lines.size(), 9U);
  EXPECT_TRUE(holds(lines[2], {"never\\", "not triggered"}));
}

TEST(TimeProfilers, StreamARowForEachIteration) {
  const TemporaryFolder folder;
  Timed timed;
  timed.add(Event::EpochStarted, "=SUM(A1,B1)", 7);
  timed.add(Event::EpochCompleted, "evaluate", 9);
  timed.engine.attach(BasicTimeProfiler({.csv = folder / "basic.csv"}));
  timed.engine.attach(HandlersTimeProfiler({.csv = folder / "new" / "handlers.csv"}));
  size_t lines_on_the_way = 0;
  timed.engine.on(Event::Terminate,
                  [&] { lines_on_the_way = split(read_text(folder / "basic.csv"), '\n').size() - 1; });
  timed.engine.on(Event::Interrupt, "late", [] {});
  timed.engine.on(Event::Started, "adds", [&] { timed.add(Event::IterationStarted.once(2), "late", 5); });
  timed.run(3);

  const std::string basic = read_text(folder / "basic.csv");
  EXPECT_EQ(std::ranges::count(basic, '\n'), 7);
  EXPECT_TRUE(basic.starts_with("epoch,iteration,Processing,Dataflow,Started,EpochStarted,"));
  const std::vector<std::string> lines = split(read_text(folder / "new" / "handlers.csv"), '\n');
  ASSERT_EQ(lines.size(), 8U);
  EXPECT_TRUE(holds(lines[0], {",\"'=SUM(A1,B1) (EpochStarted)\",evaluate (EpochCompleted),"}));
  EXPECT_EQ(lines[1], "1,1,1,1,0,7,0,0,0,0");
  EXPECT_EQ(lines[2], "1,2,2,1,0,0,9,0,0,5");
  EXPECT_EQ(lines[6], "3,6,6,1,0,0,9,0,0,0");

  timed.engine.on(Event::IterationCompleted.once(10), [&] { timed.engine.terminate(); });
  timed.run(100);
  EXPECT_EQ(lines_on_the_way, 1U + 9);
  EXPECT_EQ(std::ranges::count(read_text(folder / "basic.csv"), '\n'), 1 + 10);
  // The handlers' columns have changed, so the earlier rows are set aside.
  EXPECT_EQ(split(read_text(folder / "new" / "handlers.1.csv"), '\n'), lines);
  EXPECT_EQ(std::ranges::count(read_text(folder / "new" / "handlers.csv"), '\n'), 1 + 4);
}

TEST(TimeProfilers, RefuseAnUnusablePathBeforeTheFirstStep) {
  const TemporaryFolder folder;
  for (const std::filesystem::path& path : {folder.path(), std::filesystem::path("/dev/null/profile.csv")}) {
    Timed timed;
    timed.engine.attach(BasicTimeProfiler({.csv = path}));
    EXPECT_TRUE(throws([&] { timed.run(1); }, {path.parent_path().string()}));
    EXPECT_EQ(timed.engine.state().iteration, 0);
  }
}

TEST(Throughput, PrintsAsItGoesAndAtTheEnd) {
  Timed timed;
  const Throughput& throughput = timed.engine.attach(Throughput({.warm_up = 2, .print_every = 4}));
  log::set_level(log::Level::Info);
  ::testing::internal::CaptureStderr();
  timed.run(4);
  log::set_level(log::Level::Error);
  EXPECT_EQ(::testing::internal::GetCapturedStderr(),
            "Iteration 4: fetch 1000.000 ms, step 2500.000 ms, 0 samples/s\n"
            "Iteration 8: fetch 1000.000 ms, step 6500.000 ms, 0 samples/s\n"
            "Over 6 iterations: fetch 1000.000 ms, step 5500.000 ms, 0 samples/s\n");
  EXPECT_EQ(throughput.step_time(), Seconds(5.5));
}

TEST(Verdict, SplitsCollectivesIntoCommunicationAndWaiting) {
  detail::VerdictBuilder builder(2);
  builder.add(
      std::array<detail::Spent, 2>{{{.compute = 1, .collectives = 9}, {.data = 8, .compute = 1, .collectives = 1}}});
  TimelineVerdict verdict = builder.verdict(1);
  EXPECT_DOUBLE_EQ(verdict.ranks[0].waiting, 0.8);
  EXPECT_DOUBLE_EQ(verdict.ranks[1].waiting, 0);
  EXPECT_DOUBLE_EQ(verdict.overall.communication, 0.1);
  EXPECT_EQ(verdict.waited_for, 1);
  EXPECT_EQ(verdict.bottleneck, "data");
  EXPECT_TRUE(holds(verdict.text, {"The others wait for rank 1, which spends longer on data"}));

  builder.add(std::array<detail::Spent, 2>{{{.handlers = 7}, {.collectives = 7}}});
  verdict = builder.verdict(2);
  EXPECT_EQ(verdict.waited_for, std::nullopt);
  EXPECT_EQ(verdict.bottleneck, "waiting");
}

TEST(Profilers, GoOnAfterAnInterruptAndFinishAtASignal) {
  const TemporaryFolder folder;
  Timed timed;
  timed.engine.attach(Checkpointer({.folder = folder / "checkpoints"}));
  const auto& profiler = timed.engine.attach(HandlersTimeProfiler({.csv = folder / "profile.csv"}));
  const Timeline& timeline = timed.engine.attach(Timeline({.trace = folder / "trace.json"}));
  timed.engine.on(Event::IterationCompleted.once(1), [&] { timed.engine.interrupt(); });
  timed.engine.on(Event::IterationStarted.once(3), [] { ASSERT_EQ(std::raise(SIGUSR1), 0); });
  const std::vector<int> batches(9);
  timed.add(Event::IterationCompleted, "slow", 2);
  timed.engine.run(batches);
  EXPECT_THROW(timed.engine.run(batches), Stopped);

  EXPECT_EQ(timeline.verdict().iterations, 3);
  EXPECT_DOUBLE_EQ(timeline.verdict().overall.compute, 0.5);
  EXPECT_TRUE(exists(folder / "trace.json"));
  EXPECT_EQ(std::ranges::count(read_text(folder / "profile.csv"), '\n'), 1 + 3);
  const std::vector<ProfileRow> rows = profiler.results();
  EXPECT_EQ(std::ranges::find(rows, "Snapshot", &ProfileRow::event)->times.count(), 1);
}

TEST(Profilers, PrintOnceIfASignalFollowsTheLastIteration) {
  const TemporaryFolder folder;
  Timed timed;
  timed.engine.attach(BasicTimeProfiler());
  timed.engine.attach(Checkpointer({.folder = folder.path()}));
  timed.engine.on(Event::Completed, [] { ASSERT_EQ(std::raise(SIGUSR1), 0); });
  log::set_level(log::Level::Info);
  ::testing::internal::CaptureStderr();
  EXPECT_THROW(timed.engine.run(std::vector<int>(2)), Stopped);
  log::set_level(log::Level::Error);
  const std::string printed = ::testing::internal::GetCapturedStderr();
  EXPECT_TRUE(holds(printed, {"Dataflow"}));
  EXPECT_EQ(printed.find("Dataflow"), printed.rfind("Dataflow"));
}

TEST(RanksTimeline, CoversAnyLengthOfRunAndTracesItsStart) {
  const TemporaryFolder folder;
  Seconds now{0};
  Engine<int> engine(world(), [&](int /*batch*/) { now += Seconds(3); });
  engine.set_clock([&] { return now; });
  engine.on(Event::IterationCompleted, "\"odd\" \xff", [&] { now += Seconds(1); });
  const Timeline& timeline = engine.attach(Timeline({.trace = folder / "trace.json", .trace_iterations = 2}));
  engine.on(Event::IterationStarted.once(3), [&] { EXPECT_EQ(exists(folder / "trace.json"), world().rank() == 0); });
  engine.run(std::views::iota(0, 300));
  EXPECT_EQ(timeline.verdict().iterations, 300);
  EXPECT_DOUBLE_EQ(timeline.verdict().overall.compute, 0.75);
  EXPECT_DOUBLE_EQ(timeline.verdict().ranks.back().handlers, 0.25);
  EXPECT_EQ(detail::Tracer::installed(), nullptr);
  if (world().rank() != 0) return;

  std::vector<std::array<double, 3>> steps;
  const nlohmann::json trace = nlohmann::json::parse(read_text(folder / "trace.json"));
  for (const auto& event : trace.at("traceEvents")) {
    if (event.at("name") == "step" && event.at("pid") == world().size() - 1) {
      steps.push_back({event.at("args").at("iteration"), event.at("ts"), event.at("dur")});
    }
  }
  EXPECT_EQ(steps, (std::vector<std::array<double, 3>>{{1, 0, 3e6}, {2, 4e6, 3e6}}));
}

}  // namespace
}  // namespace lockstep::testing
