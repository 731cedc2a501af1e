// Each rank has a folder of its own, so rank 1 keeps the copies.

#include <sys/stat.h>

#include <csignal>
#include <fstream>
#include <ranges>
#include <thread>

#include <lockstep/core/file.h>
#include <lockstep/engine/engine.h>
#include <lockstep/formats/checkpoint_format.h>
#include <lockstep/handlers/checkpointer.h>

#include "support/testing.h"

namespace lockstep::testing {
namespace {

/// Trains up to iteration `limit`, saving after each, and returns the one that it went on from.
int64_t start_of_copied_run(const std::filesystem::path& folder, int64_t limit, const World& ranks = world(),
                            const std::function<void(int64_t)>& before_iteration = {}) {
  Engine<int> engine(ranks, [](int /*batch*/) {});
  engine.attach(Checkpointer(
      {.folder = folder, .resume = true, .every_iterations = 1, .in_background = false, .second_copy = true}));
  int64_t start = -1;
  engine.on(Event::Started, [&] { start = engine.state().iteration; });
  if (before_iteration) engine.on(Event::IterationStarted, [&] { before_iteration(engine.state().iteration); });
  engine.run(std::views::iota(0, 100), {.max_iterations = limit});
  return start;
}

TEST(RanksSecondCopy, TakesThePlaceOfDamagedCheckpoints) {
  if (world().size() == 1) GTEST_SKIP();
  for (const size_t damaged : {1, 2}) {
    const TemporaryFolder folder;
    start_of_copied_run(folder.path(), 3);
    for (const auto& entry : detail::list_checkpoints(folder.path()) | std::views::take(damaged))
      write_file(entry.path / "engine.safetensors", "damaged");
    EXPECT_EQ(start_of_copied_run(folder.path(), 3), 3);
  }
}

TEST(RanksSecondCopy, IsTakenIfRankZeroNeverSavedItButNotIfTheUserWentBack) {
  if (world().size() == 1) GTEST_SKIP();
  const TemporaryFolder folder;
  const std::filesystem::path own = folder / "own";
  // As a disk that is put back from a snapshot of iteration 2.
  start_of_copied_run(own, 4, world(), [&](int64_t iteration) {
    if (iteration != 3 || world().rank() != 0) return;
    while (!detail::first_line_of(own / ".lineage").ends_with(" 2")) std::this_thread::yield();
    std::filesystem::create_directory(folder / "snapshot");
    std::filesystem::copy(own / ".lineage", folder / "snapshot");
    const std::filesystem::path newest = detail::list_checkpoints(own).front().path;
    std::filesystem::copy(newest, folder / "snapshot" / newest.filename());
  });
  if (world().rank() == 0) {
    std::filesystem::remove_all(own);
    std::filesystem::rename(folder / "snapshot", own);
  }
  EXPECT_EQ(start_of_copied_run(own, 6), 4);

  if (world().rank() == 0) std::filesystem::remove_all(detail::list_checkpoints(own).front().path);
  EXPECT_EQ(start_of_copied_run(own, 6), 5);
}

TEST(RanksSecondCopy, AJobDoesNotBeginAnewWithoutTheNodeThatHasIt) {
  if (world().size() < 3) GTEST_SKIP();
  const TemporaryFolder folder;
  start_of_copied_run(folder.path(), 2);
  if (world().rank() == 0) std::filesystem::remove_all(folder.path());
  if (const std::optional<World> rest = world().subgroup({0, 2})) {
    EXPECT_TRUE(throws([&] { start_of_copied_run(folder.path(), 3, *rest); }, {"knows of copies", "absent"}));
  }
  EXPECT_EQ(start_of_copied_run(folder.path(), 3), 2);
}

TEST(RanksSecondCopy, ARunThatBeganAnewGivesWayWhenThatNodeArrives) {
  if (world().size() == 1) GTEST_SKIP();
  const TemporaryFolder folder;
  start_of_copied_run(folder.path(), 4);
  if (const std::optional<World> alone = world().subgroup({0})) {
    std::filesystem::remove_all(folder.path());
    EXPECT_EQ(start_of_copied_run(folder.path(), 1, *alone), 0);
  }
  EXPECT_EQ(start_of_copied_run(folder.path(), 5), 4);
  EXPECT_EQ(start_of_copied_run(folder.path(), 5), 5);
}

TEST(RanksSecondCopy, ASignalWhileTheLastOneIsWrittenIsNotSwallowed) {
  if (world().size() == 1) GTEST_SKIP();
  const TemporaryFolder folder;
  Engine<int> engine(world(), [](int /*batch*/) {});
  engine.attach(Checkpointer({.folder = folder.path(), .second_copy = true}));
  engine.run(std::views::iota(0, 100), {.max_iterations = 1});
  std::jthread slow_disk;
  if (world().rank() == 1) {
    // The copy's thread reads the lock before it ends, and so waits for this pipe to close.
    const std::filesystem::path lock = std::filesystem::directory_iterator(folder / "copies")->path() / ".lock";
    std::filesystem::remove(lock);
    EXPECT_EQ(mkfifo(lock.c_str(), 0600), 0);
    slow_disk = std::jthread([lock] {
      const std::ofstream pipe(lock);
      std::this_thread::sleep_for(std::chrono::milliseconds(300));
      EXPECT_EQ(raise(SIGTERM), 0);
    });
  }
  EXPECT_THROW(engine.run(std::views::iota(0, 100), {.max_iterations = 2}), Stopped);
}

}  // namespace
}  // namespace lockstep::testing
