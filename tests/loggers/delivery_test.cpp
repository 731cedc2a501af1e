#include <cmath>
#include <fstream>
#include <future>
#include <thread>

#include <lockstep/core/error.h>
#include <lockstep/formats/csv.h>
#include <lockstep/trackers/backends/built_in.h>
#include <lockstep/trackers/delivery/backlog.h>
#include <lockstep/trackers/formats/append_file.h>
#include <lockstep/trackers/formats/names.h>
#include <lockstep/trackers/formats/record.h>
#include <lockstep/trackers/formats/wandb_file.h>

#include "loggers/recorder.h"

namespace lockstep::testing {
namespace {

namespace fs = std::filesystem;
using detail::Backlog;

Series counting(int64_t first, int64_t last) {
  Series points;
  for (int64_t step = first; step <= last; ++step) points.emplace_back(step, static_cast<double>(step));
  return points;
}

void log_all(const Logger& logger, const Series& points, const std::string& name = "x") {
  for (const auto& [step, value] : points) logger.log_scalar(name, value, step);
}

/// One process's part of a run.
struct Sitting {
  Sitting(const TemporaryFolder& folder, bool resume, Seconds timeout = Seconds(30))
      : logger(world(), {.folder = folder.path(), .own_trackers = {recorder}, .finish_timeout = timeout}) {
    logger.start(resume);
  }

  std::shared_ptr<Recorder> recorder = std::make_shared<Recorder>();
  Logger logger;
};

fs::path undelivered(const TemporaryFolder& folder, const Recorder& recorder) {
  return folder / "recorder" / (recorder.run_id + ".undelivered.jsonl");
}

TEST(Delivery, AStuckTrackerHoldsNothingUpAndLaterGetsAllInOrder) {
  const TemporaryFolder folder;
  const Sitting run(folder, false);
  std::promise<void> release;
  run.recorder->before_write = [released = release.get_future().share()](auto) { released.wait(); };
  const Series points = counting(1, 3 * Backlog::kMostInMemory);
  log_all(run.logger, points);
  EXPECT_FALSE(run.logger.flush(Seconds(0.05)));
  EXPECT_FALSE(fs::is_empty(folder / "recorder")) << "the queue is not bounded in memory";
  release.set_value();
  run.logger.finish();
  EXPECT_EQ(run.recorder->series.at("x"), points);
  EXPECT_TRUE(fs::is_empty(folder / "recorder"));
}

TEST(Delivery, ATrackerThatNeverReturnsIsLeftBehindAndItsPointsAreKept) {
  const TemporaryFolder folder;
  const Sitting run(folder, false, Seconds(0.5));
  std::promise<void> entered;
  const std::future<void> has_entered = entered.get_future();
  run.recorder->before_write = [&](auto) {
    entered.set_value();
    for (;;) std::this_thread::sleep_for(std::chrono::hours(1));
  };
  log_all(run.logger, counting(1, 3));
  run.logger.flush(Seconds(0));
  has_entered.wait();
  run.logger.finish();
  EXPECT_EQ(std::ranges::count(read_text(undelivered(folder, *run.recorder)), '\n'), 3);
}

TEST(Delivery, ManyThreadsMayLog) {
  const Recorded log;
  std::vector<std::thread> threads;
  for (const char* name : {"a", "b", "c"})
    threads.emplace_back([&, name] { log_all(log.logger, counting(1, 5000), name); });
  for (std::thread& thread : threads) thread.join();
  for (const char* name : {"a", "b", "c"}) EXPECT_EQ(log.series().at(name), counting(1, 5000));
}

TEST(Delivery, WhatADeadTrackerMissedIsKeptAndSentOnResuming) {
  const TemporaryFolder folder;
  const Sitting first(folder, false, Seconds(0.1));
  first.recorder->before_write = [&](auto) {
    for (;;) first.recorder->run->pause_before_retry("it is away", Seconds(0));
  };
  log_all(first.logger, counting(1, 30));
  first.logger.log_scalar("odd", -INFINITY, 1);
  first.logger.finish(RunStatus::Stopped);
  EXPECT_EQ(first.recorder->status, RunStatus::Stopped);
  EXPECT_TRUE(holds(read_text(undelivered(folder, *first.recorder)), {R"("name":"x","step":30,)", R"("-Infinity")"}));

  const Sitting second(folder, true);
  log_all(second.logger, counting(21, 40));
  second.logger.finish();
  EXPECT_EQ(second.recorder->run_id, first.recorder->run_id);
  EXPECT_EQ(second.recorder->series.at("x"), counting(1, 40));
  EXPECT_EQ(second.recorder->series.at("odd"), (Series{{1, -INFINITY}}));
  EXPECT_FALSE(fs::exists(undelivered(folder, *first.recorder)));
}

TEST(Delivery, ARefusedBatchIsKeptAndDoesNotBlockLaterOnes) {
  const TemporaryFolder folder;
  const Sitting run(folder, false);
  run.recorder->before_write = [](auto points) {
    if (points.front().name == "bad") throw Error("refused");
  };
  run.logger.log_scalar("bad", 1, 1);
  EXPECT_FALSE(run.logger.flush());
  run.logger.log_scalar("good", 2, 2);
  run.logger.finish();
  EXPECT_EQ(run.recorder->series, (std::map<std::string, Series>{{"good", {{2, 2}}}}));
  const std::string kept = read_text(undelivered(folder, *run.recorder));
  EXPECT_TRUE(holds(kept, {R"("name":"bad")"}));
  EXPECT_EQ(std::ranges::count(kept, '\n'), 1);
}

TEST(Delivery, TheQueueIsOnDiskDuringTheFinalWait) {
  const TemporaryFolder folder;
  const Sitting run(folder, false);
  std::promise<void> release;
  run.recorder->before_write = [released = release.get_future().share()](auto) { released.wait(); };
  ASSERT_TRUE(run.logger.flush());
  log_all(run.logger, counting(1, 30));
  std::thread finishing([&] { run.logger.finish(); });
  const auto lines = [&] { return std::ranges::count(detail::contents_of(undelivered(folder, *run.recorder)), '\n'); };
  for (int tries = 0; tries < 1000 && lines() < 30; ++tries) std::this_thread::sleep_for(std::chrono::milliseconds(10));
  EXPECT_EQ(lines(), 30);
  release.set_value();
  finishing.join();
  EXPECT_EQ(run.recorder->series.at("x"), counting(1, 30));
  EXPECT_TRUE(fs::is_empty(folder / "recorder"));
}

TEST(Delivery, ABatchThatIsRefusedInPartAndThenCutShortRepeatsNoSeries) {
  struct BySeries final : Recorder {
    [[nodiscard]] bool takes_one_series_at_a_time() const override { return true; }
    [[nodiscard]] Seconds batch_period() const override { return Seconds(1000); }
  };
  const TemporaryFolder folder;
  const auto first = std::make_shared<BySeries>();
  first->before_write = [&](auto points) {
    if (points.front().name == "b") throw Error("refused");
    while (points.front().name == "d") first->run->pause_before_retry("it is away", Seconds(0));
  };
  const Logger logger(world(), {.folder = folder.path(), .own_trackers = {first}, .finish_timeout = Seconds(1)});
  for (const char* name : {"a", "b", "c", "d", "e"}) log_all(logger, counting(1, 2), name);
  logger.finish();
  const Series both = counting(1, 2);
  EXPECT_EQ(first->series, (std::map<std::string, Series>{{"a", both}, {"c", both}}));

  const Sitting second(folder, true);
  second.logger.finish();
  EXPECT_EQ(second.recorder->series, (std::map<std::string, Series>{{"b", both}, {"d", both}, {"e", both}}));
}

TEST(Delivery, PointsWaitToLearnWhetherTheRunResumes) {
  const TemporaryFolder folder;
  const Sitting first(folder, false);
  first.logger.finish();
  const auto recorder = std::make_shared<Recorder>();
  const Logger logger(world(), {.folder = folder.path(), .own_trackers = {recorder}});
  log_all(logger, counting(1, 2));
  logger.start(true);
  logger.finish();
  EXPECT_EQ(recorder->run_id, first.recorder->run_id);
  EXPECT_EQ(recorder->series.at("x"), counting(1, 2));
}

TEST(Delivery, ResumingAfterAFlushHasStartedANewRunIsAWarning) {
  const Recorded run;
  log_all(run.logger, counting(1, 2));
  EXPECT_EQ(run.series().at("x"), counting(1, 2));
  EXPECT_TRUE(warns_once([&] { run.logger.start(true); }, {"have started a new run"}));
}

TEST(Delivery, ALoopThatFailsWithoutHavingStartedKeepsItsPoints) {
  const Recorded log;
  log_all(log.logger, counting(1, 2));
  log.logger.finish(RunStatus::Failed);
  EXPECT_EQ(log.recorder->series.at("x"), counting(1, 2));
  EXPECT_EQ(log.recorder->status, RunStatus::Failed);
}

TEST(Delivery, AResumedRunSkipsExactRepeatsButNotNewValues) {
  const TemporaryFolder folder;
  log_all(Sitting(folder, false).logger, counting(1, 6));
  const Sitting resumed(folder, true);
  log_all(resumed.logger, {{3, 3}, {4, 4}, {5, 0.5}, {6, 6}});
  resumed.logger.finish();
  EXPECT_EQ(resumed.recorder->series.at("x"), (Series{{5, 0.5}, {6, 6}}));

  const Sitting fresh(folder, false);
  log_all(fresh.logger, counting(1, 6));
  fresh.logger.finish();
  EXPECT_NE(fresh.recorder->run_id, resumed.recorder->run_id);
  EXPECT_EQ(fresh.recorder->series.at("x"), counting(1, 6));
}

TEST(Delivery, AResumedRunFillsAGapAndRepeatsNoRowAfterIt) {
  const TemporaryFolder folder;
  for (const int64_t first : {6, 1}) {
    const Logger logger(world(), {.folder = folder.path(), .trackers = "csv"});
    logger.start(/*resume=*/first == 1);
    log_all(logger, counting(first, 9));
    logger.finish();
  }
  const std::string rows = read_text(fs::directory_iterator(folder / "csv")->path() / "scalars.csv");
  EXPECT_EQ(std::ranges::count(rows, '\n'), 1 + 9) << rows;
}

TEST(Delivery, ARunThatLoggedNowhereDoesNotContinueAnOlderOne) {
  const TemporaryFolder folder;
  const Sitting older(folder, false);
  older.logger.finish();
  Logger(world(), {.folder = folder.path(), .trackers = "none"}).start(false);
  const Sitting resumed(folder, true);
  resumed.logger.finish();
  EXPECT_NE(resumed.recorder->run_id, older.recorder->run_id);
}

TEST(Delivery, MistakesAreErrors) {
  const TemporaryFolder folder;
  const auto make = [&](const std::string& trackers, const std::map<std::string, std::string>& variables = {}) {
    return Logger(world(), {.folder = folder.path(), .trackers = trackers, .variables = variables});
  };
  EXPECT_TRUE(throws([&] { make("csv,tensorbord"); }, {"no tracker 'tensorbord'", "tensorboard"}));
  EXPECT_TRUE(throws([&] { make("wandb", {{"WANDB_MODE", "of"}}); }, {"WANDB_MODE", "offline"}));
  EXPECT_TRUE(throws([&] { make("wandb", {{"WANDB_MODE", "shared"}}); }, {"overwrite their rows"}));
  EXPECT_TRUE(throws([&] { Logger(world(), {.trackers = "csv"}); }, {"needs a folder"}));
  EXPECT_TRUE(throws([&] { static_cast<void>(make("csv").only("cvs")); }, {"no tracker 'cvs'"}));
  EXPECT_TRUE(throws([&] { make("csv").log_scalar("", 1, 1); }, {"without a name"}));
  EXPECT_TRUE(
      throws([&] { make("jsonl,csv").log_histogram("w", seeded({3}, 1), 1); }, {"'w'", "csv has no histograms"}));

  const Sitting run(folder, false);
  EXPECT_TRUE(throws([&] { Sitting(folder, false); }, {"another Logger"}));
  run.logger.finish();
  EXPECT_TRUE(throws([&] { run.logger.log_scalar("x", 1, 1); }, {"after its finish"}));
}

/// An empty home and working folder, and none of the tester's variables. Making a tracker contacts nobody.
struct VendorSettings : ::testing::Test {
  VendorSettings() {
    fs::current_path(home.path());
    variables.set("HOME", home.path());
    for (const char* name :
         {"NETRC", "WANDB_API_KEY", "WANDB_BASE_URL", "WANDB_CONFIG_DIR", "WANDB_ENTITY", "WANDB_MODE"})
      variables.set(name, "");
    for (const char* suffix : {"API_HOST", "CONFIG_FILE", "OFFLINE_MODE"}) {
      for (const std::string prefix : {"CLEARML_", "TRAINS_"}) variables.set(prefix + suffix, "");
    }
  }

  void TearDown() override { fs::current_path(before); }

  void write(const std::string& name, const std::string& text) const {
    fs::create_directories((home / name).parent_path());
    std::ofstream(home / name) << text;
  }

  [[nodiscard]] std::string wandb(const std::string& name) const {
    return detail::with_wandb_settings(variables).get(name);
  }

  fs::path before = fs::current_path();
  TemporaryFolder home;
  detail::Variables variables{std::map<std::string, std::string>()};
};

TEST_F(VendorSettings, WandbTakesVariablesThenTheFoldersFileThenTheUsers) {
  write(".config/wandb/settings",
        "[default]\nbase_url = http://127.0.0.1:1\r\n# mode = run\nEntity: team\n[other]\nmode = run\n");
  EXPECT_EQ(wandb("WANDB_BASE_URL"), "http://127.0.0.1:1");
  EXPECT_EQ(wandb("WANDB_ENTITY"), "team");
  EXPECT_EQ(wandb("WANDB_MODE"), "");
  write("elsewhere/settings", "[default]\nbase_url = http://127.0.0.1:2\ndisabled = true\n");
  variables.set("WANDB_CONFIG_DIR", "~/elsewhere");
  EXPECT_EQ(wandb("WANDB_BASE_URL"), "http://127.0.0.1:2");
  EXPECT_EQ(wandb("WANDB_MODE"), "offline");
  write("wandb/settings", "[default]\nbase_url = http://127.0.0.1:3\n");
  EXPECT_EQ(wandb("WANDB_BASE_URL"), "http://127.0.0.1:3");
  write(".wandb/settings", "[default]\nmode = disabled\n");
  EXPECT_EQ(detail::make_wandb(variables), nullptr);
  variables.set("WANDB_MODE", "online");
  variables.set("WANDB_BASE_URL", "http://127.0.0.1:4");
  EXPECT_EQ(wandb("WANDB_MODE"), "online");
  EXPECT_EQ(wandb("WANDB_BASE_URL"), "http://127.0.0.1:4");
}

TEST_F(VendorSettings, WandbStaysOfflineIfItsServerCannotBeKnown) {
  fs::create_directories(home / "wandb/settings");
  EXPECT_EQ(wandb("WANDB_MODE"), "offline");
  variables.set("WANDB_BASE_URL", "http://127.0.0.1:1");
  EXPECT_EQ(wandb("WANDB_MODE"), "");
}

TEST_F(VendorSettings, ClearMlNeedsAHostIfAConfigurationFileMayNameOne) {
  variables.set("CLEARML_API_ACCESS_KEY", "key");
  const auto make = [&] { detail::make_clearml(variables); };
  for (const std::string name : {"trains.conf", "clearml.conf"}) {
    write(name, "");
    EXPECT_TRUE(throws(make, {"CLEARML_API_HOST", name}));
    fs::remove(home / name);
  }
  variables.set("CLEARML_CONFIG_FILE", "own.conf");
  EXPECT_TRUE(throws(make, {"CLEARML_API_HOST", "own.conf"}));
  variables.set("CLEARML_OFFLINE_MODE", "1");
  EXPECT_NE(detail::make_clearml(variables), nullptr);
}

TEST(Backlog, ABatchMayMoveToTheFileWhileItIsUnderWay) {
  const TemporaryFolder folder;
  Backlog backlog(folder / "kept.jsonl");
  for (int step = 1; step <= 3; ++step) backlog.push(ScalarPoint{"x", step});
  const Backlog::Batch batch = backlog.front(2);
  backlog.save();
  backlog.push(ScalarPoint{"x", 4});
  backlog.pop(batch.count);
  EXPECT_EQ(std::get<ScalarPoint>(backlog.front(10).records.at(0)).step, 3);
  EXPECT_EQ(backlog.close([](const auto&) { return true; }).kept, 2U);
}

TEST(Backlog, IsRecoveredInPlaceIfItCannotBeRewritten) {
  const TemporaryFolder folder;
  Backlog earlier(folder / "kept.jsonl");
  for (int step = 1; step <= 3; ++step) earlier.push(ScalarPoint{"x", step});
  earlier.save();
  write_file(folder / detail::concat(detail::kPartialPrefix, "kept.jsonl") / "in the way", "");

  Backlog backlog(folder / "kept.jsonl");
  int noted = 0;
  backlog.recover([](const detail::Record& record) { return std::get<ScalarPoint>(record).step != 2; },
                  [&](const detail::Record& /*record*/) { ++noted; });
  backlog.push(ScalarPoint{"x", 2});
  backlog.save();
  std::vector<int64_t> steps;
  const Backlog::Batch batch = backlog.front(10);
  steps.reserve(batch.records.size());
  for (const detail::Record& record : batch.records) steps.push_back(std::get<ScalarPoint>(record).step);
  EXPECT_EQ(steps, (std::vector<int64_t>{1, 3, 2}));
  EXPECT_EQ(noted, 3);
}

TEST(Backlog, WithoutADiskItStaysBoundedAndCountsTheLoss) {
  const TemporaryFolder folder;
  std::ofstream(folder / "file") << "in the way";
  Backlog backlog(folder / "file" / "kept.jsonl");
  for (size_t i = 1; i <= Backlog::kMostInMemory + 5; ++i)
    ASSERT_EQ(backlog.push(ScalarPoint{"x"}), std::min(i, Backlog::kMostInMemory));
  const Backlog::Remains remains = backlog.close([](const auto&) { return true; });
  EXPECT_EQ(remains.lost, Backlog::kMostInMemory + 5);
  EXPECT_TRUE(holds(remains.why_lost, {"cannot create the folder"}));
}

TEST(LogFormats, FilesThatACrashCutShortAreMended) {
  const TemporaryFolder folder;
  std::ofstream(folder / "lines") << "whole\ncut sh";
  detail::AppendFile::of_lines(folder / "lines").append("next\n");
  EXPECT_EQ(read_text(folder / "lines"), "whole\nnext\n");

  std::vector<std::string> read;
  const auto reopen = [&] {
    read.clear();
    return detail::WandbFile(folder / "run",
                             [&](std::string_view record) { return !read.emplace_back(record).empty(); });
  };
  // The first ends three bytes before its block does, and the second spans three blocks.
  const std::vector<std::string> records{std::string(32768 - 17, 'a'), std::string(70'000, 'b')};
  reopen().append({records[0], records[1], "cut short"});
  fs::resize_file(folder / "run", fs::file_size(folder / "run") - 1);
  reopen().append({"next"});
  reopen();
  EXPECT_EQ(read, (std::vector<std::string>{records[0], records[1], "next"}));
}

TEST(LogFormats, HistogramsCountFiniteValuesOverAnyRange) {
  HistogramPoint wide;
  EXPECT_EQ(detail::fill_histogram(wide, std::vector<double>{-1.7e308, NAN, 0, INFINITY, 1.7e308}), 3U);
  EXPECT_EQ(wide.counts.at(0) + wide.counts.at(32) + wide.counts.at(63), 3);
  EXPECT_EQ(wide.edges.back(), 1.7e308);
  HistogramPoint constant;
  detail::fill_histogram(constant, std::vector<double>{2, 2});
  EXPECT_EQ(constant.counts, std::vector<int64_t>{2});
  EXPECT_EQ(constant.edges, (std::vector<double>{2, 2}));
}

TEST(LogFormats, TextStaysText) {
  EXPECT_EQ(csv_cell("a b"), "a b");
  EXPECT_EQ(csv_cell("a,\"b\""), "\"a,\"\"b\"\"\"");
  for (const std::string formula : {"=1", "+1", "-1", "@a", " =1", "\t=1"})
    EXPECT_EQ(csv_cell(formula), "\"'" + formula + '"');
  EXPECT_EQ(detail::shell_word("it's $HOME"), R"('it'\''s $HOME')");
  EXPECT_EQ(detail::valid_utf8("é\xC0\xAF\xED\xA0"), "é\uFFFD\uFFFD\uFFFD\uFFFD");
}

}  // namespace
}  // namespace lockstep::testing
