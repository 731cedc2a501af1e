#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include <lockstep/trackers/tracker.h>

namespace at {
class Tensor;
}

namespace lockstep {

class EngineBase;
class World;

namespace detail {
class LogSession;
}

struct LoggerOptions {
  /// Each tracker's files go in a folder of its name within this one. Only rank 0 uses it, and one Logger at a time.
  std::filesystem::path folder;

  /// Any of tensorboard, mlflow, wandb, clearml, visdom, polyaxon, jsonl and csv, joined by commas; or "none".
  std::string trackers;

  /// By default, what the tracker's environment variables say, or else "lockstep" and the run's id.
  std::string project;
  std::string run_name;

  /// Values that take the place of environment variables, as in `{{"MLFLOW_TRACKING_URI", "http://host:5000"}}`.
  std::map<std::string, std::string> variables;

  std::vector<std::shared_ptr<Tracker>> own_trackers;

  /// Whether a tracker that cannot be reached at the start is an error. Otherwise it is a warning.
  bool required = false;

  /// How long a finished run waits for its trackers. A stopped run waits 10 s at most, and a failed one 2.5 s.
  Seconds finish_timeout{30};
};

/// Sends a run's numbers to experiment trackers, in the background. Make it on every rank: only rank 0 writes, and no
/// call is a collective. Copies refer to the same run, which ends with the last of them. Thread-safe.
class Logger {
 public:
  Logger(const World& world, const LoggerOptions& options);

  /// Starts the run when `trainer` starts, or continues the folder's run if the trainer was resumed, and takes the
  /// final status from it. What is logged before that waits.
  void attach_to(EngineBase& trainer) const;

  /// For a loop without an engine: starts a new run, or with `resume` continues the folder's run if it has one.
  /// Later calls do nothing. Points wait for it, until `flush`, `finish` or their number, 100,000, starts a new run.
  void start(bool resume) const;

  /// '/' divides a name into parts, as in "training/loss".
  void log_scalar(std::string_view name, double value, int64_t step) const;

  /// Logs the distribution of the finite elements, in 64 bins. It throws if one of the trackers has no histograms.
  void log_histogram(std::string_view name, const at::Tensor& values, int64_t step) const;

  void log_parameters(const RunParameters& parameters) const;

  /// The same run, for just these of its trackers, joined by commas.
  [[nodiscard]] Logger only(std::string_view trackers) const;

  /// Whether logging does anything on this rank, so that the work of computing a value can be skipped.
  [[nodiscard]] bool is_writing() const { return !trackers_.empty(); }

  /// Waits until the trackers have all that was logged, and returns whether they do. If points wait for the start and
  /// no trainer is attached, it starts a new run.
  bool flush(Seconds timeout = Seconds(30)) const;  // NOLINT(modernize-use-nodiscard)

  /// Ends the run now. Logging after that is an error.
  void finish(RunStatus status = RunStatus::Finished) const;

 private:
  std::shared_ptr<detail::LogSession> session_;  ///< Null on the other ranks.
  std::vector<size_t> trackers_;
};

}  // namespace lockstep
