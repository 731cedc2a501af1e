#pragma once

#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <thread>

#include <lockstep/trackers/delivery/backlog.h>
#include <lockstep/trackers/delivery/ledger.h>
#include <lockstep/trackers/delivery/run_folder.h>
#include <lockstep/trackers/tracker.h>

namespace lockstep::detail {

/// One tracker's queue, and the thread that empties it. The thread shares ownership, since it may have to be left
/// behind in a call that never returns.
class Sender final : public TrackerRun {
 public:
  using Clock = std::chrono::steady_clock;

  /// Call `end` and then `wait_for_end` on what it returns.
  static std::shared_ptr<Sender> start(std::shared_ptr<Tracker> tracker, const SavedRun& run);

  /// From one thread at a time.
  void push(const Record& record);

  void save_queue() { backlog_.save(); }

  /// Waits for the first try at opening the run, and returns what went wrong.
  std::optional<std::string> wait_for_start(Clock::time_point deadline);

  bool flush(Clock::time_point deadline);

  /// The queue has until `deadline`, and then the status has a second more. A later call can only shorten that.
  void end(RunStatus status, Clock::time_point deadline);

  /// Warns of whatever was not delivered, and ends that with the sentence `what_sends_it`.
  void wait_for_end(const std::string& what_sends_it);

  void pause_before_retry(const std::string& reason, Seconds at_least) override;
  [[nodiscard]] bool is_out_of_time() const override;
  void warn_once(const std::string& message) override;

 private:
  enum class Stage : uint8_t { Opening, Open, Closing, Done };

  Sender(std::shared_ptr<Tracker> tracker, const SavedRun& run);

  void work();
  void deliver();
  void write(const std::vector<Record>& records);
  void write_kind(const std::vector<Record>& records);
  void write_parameters(const std::vector<RunParameters>& additions);
  bool attempt(const std::function<void()>& action);
  void report(const std::string& problem);
  void save_notes();
  void move_to(Stage stage);

  const std::shared_ptr<Tracker> tracker_;
  const std::string tracker_name_;
  const std::filesystem::path notes_path_;
  const std::filesystem::path parameters_path_;
  const Ledger ledger_;
  Backlog backlog_;
  RepeatFilter repeats_;
  std::thread thread_;

  // The thread's own.
  std::map<std::string, std::string> saved_notes_;
  std::set<std::string> warnings_;
  int failures_in_a_row_ = 0;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  Stage stage_ = Stage::Opening;
  std::optional<RunStatus> status_;
  Clock::time_point deadline_ = Clock::time_point::max();
  uint64_t rounds_wanted_ = 0;  ///< Each asks the thread to write all that is queued, without waiting for more.
  uint64_t rounds_done_ = 0;
  std::string problem_;  ///< The latest.
  bool has_refused_ = false;
  bool is_closed_ = false;
};

}  // namespace lockstep::detail
