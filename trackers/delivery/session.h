#pragma once

#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include <lockstep/trackers/delivery/run_folder.h>
#include <lockstep/trackers/formats/record.h>
#include <lockstep/trackers/logger.h>

namespace lockstep::detail {

class Sender;

/// What the copies of a Logger share on rank 0: its trackers, and the run from start to finish. Thread-safe.
class LogSession {
 public:
  /// Positions in the list of trackers.
  using Targets = std::vector<size_t>;

  enum class TrainerStage : uint8_t { None, Attached, Run };

  LogSession(LoggerOptions options, JobAttempt attempt);
  LogSession(const LogSession&) = delete;
  LogSession& operator=(const LogSession&) = delete;
  ~LogSession();

  [[nodiscard]] size_t tracker_count() const { return trackers_.size(); }
  [[nodiscard]] Targets find_trackers(std::string_view names) const;

  void set_trainer_stage(TrainerStage stage);
  void start(bool resume);

  void log_scalar(const Targets& targets, std::string_view name, double value, int64_t step);
  void log_histogram(const Targets& targets, std::string_view name, std::span<const double> values, int64_t step);
  void log_parameters(const Targets& targets, const RunParameters& parameters);

  void save_queues();
  bool flush(const Targets& targets, Seconds timeout);

  /// The status with which the run ends, unless more happens. The program may still log, or fail.
  void expect_status(RunStatus status);
  void finish(RunStatus status);

 private:
  struct Destination {
    std::shared_ptr<Tracker> tracker;
    std::string name;
    bool has_histograms;
    bool serves_earlier_runs;     ///< It can be made again for another run of the folder.
    std::vector<Record> waiting;  ///< For the start.
  };

  // These need the mutex.
  void add(const Targets& targets, const Record& record);
  void start_senders(bool resume);
  void start_unasked();
  void send_earlier_runs(const std::vector<SavedRun>& runs);

  const LoggerOptions options_;
  const JobAttempt attempt_;
  const int exceptions_at_birth_ = std::uncaught_exceptions();
  std::vector<Destination> trackers_;

  std::mutex mutex_;
  std::optional<RunFolder> run_;
  std::vector<std::shared_ptr<Sender>> senders_;  ///< One for each tracker, from the start on.
  std::vector<std::pair<std::shared_ptr<Sender>, RunStatus>> earlier_senders_;
  TrainerStage trainer_stage_ = TrainerStage::None;
  RunStatus expected_status_ = RunStatus::Finished;
  size_t waiting_points_ = 0;
  bool has_started_ = false;
  bool has_assumed_new_run_ = false;
  bool has_finished_ = false;
  bool has_warned_of_values_ = false;
};

}  // namespace lockstep::detail
