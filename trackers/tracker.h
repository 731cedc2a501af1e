#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include <lockstep/core/text.h>

namespace lockstep {

// Names are valid UTF-8, with '/' between their parts. Times are seconds since 1970.

struct ScalarPoint {
  std::string name;
  int64_t step = 0;
  double time = 0;
  double value = 0;
};

struct HistogramPoint {
  std::string name;
  int64_t step = 0;
  double time = 0;
  std::vector<double> edges;  ///< One more than there are counts.
  std::vector<int64_t> counts;
  double sum = 0;
  double sum_of_squares = 0;
};

/// A run's settings, such as its batch size.
using RunParameter = std::variant<bool, int64_t, double, std::string>;
using RunParameters = std::map<std::string, RunParameter>;

enum class RunStatus : uint8_t { Finished, Failed, Stopped };

/// "finished", "failed" or "stopped".
std::string_view to_string(RunStatus status);

/// The run that a tracker writes. It lives as long as the tracker is in use.
class TrackerRun {
 public:
  virtual ~TrackerRun() = default;

  /// Such as "20261225-074538-3fa9c1". It and the start time stay the same when the run is resumed.
  std::string id;
  double start_time = 0;

  /// From the LoggerOptions. They may be empty.
  std::string project;
  std::string name;

  /// The tracker's own folder. Earlier runs may have files there too.
  std::filesystem::path folder;

  /// What the tracker needs to continue the run in another process, such as a server's id for it. It is saved in plain
  /// text, so it takes no credentials.
  std::map<std::string, std::string> notes;

  /// Waits before another try at something that failed for `reason`, and longer with each failure in a row. It throws
  /// when the Logger can wait no more.
  virtual void pause_before_retry(const std::string& reason, Seconds at_least) = 0;

  /// Whether a call that is under way should give up, by throwing.
  [[nodiscard]] virtual bool is_out_of_time() const = 0;

  virtual void warn_once(const std::string& message) = 0;
};

/// One destination of a Logger. From `open` on it is called by one background thread, so it may block. If a write
/// throws, those points are kept in a local file, and later ones are still offered.
class Tracker {
 public:
  virtual ~Tracker() = default;

  /// Up to 100 ASCII letters, digits, '_' and '-'. It names the tracker's folder.
  [[nodiscard]] virtual std::string name() const = 0;
  [[nodiscard]] virtual bool has_histograms() const { return false; }

  /// For a tracker that could take some series of a batch and then fail, and so would get those again.
  [[nodiscard]] virtual bool takes_one_series_at_a_time() const { return false; }

  /// Whether a series keeps its later points when it gets one of an earlier step. If not, a resumed run sends those
  /// again.
  [[nodiscard]] virtual bool keeps_later_points() const { return false; }

  /// The server that it sends to, and the place there, on one line without credentials. Empty if it only writes files.
  [[nodiscard]] virtual std::string destination() const { return ""; }

  /// How long points are collected before they are written.
  [[nodiscard]] virtual Seconds batch_period() const { return Seconds(1); }

  /// Starts or continues the run. Returns a line that tells the user where to see it, or nothing.
  virtual std::string open(TrackerRun& run) = 0;

  virtual void write_scalars(std::span<const ScalarPoint> points) = 0;
  virtual void write_histograms(std::span<const HistogramPoint> /*points*/) {}

  /// All that the run has logged so far, also before it was resumed. Real numbers among them are finite.
  virtual void write_parameters(const RunParameters& parameters) = 0;

  /// Called about twice a minute.
  virtual void keep_alive() {}

  virtual void close(RunStatus status) = 0;
};

}  // namespace lockstep
