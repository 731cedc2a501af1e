#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include <lockstep/engine/engine_base.h>
#include <lockstep/handlers/profiling/time_statistics.h>

namespace lockstep {

struct ProfilerOptions {
  /// Rank 0 writes a row of seconds there for each iteration, as it goes. A resumed run adds to the file.
  std::filesystem::path csv;

  /// Whether rank 0 prints the table when a run completes, or a signal stops it.
  bool print = true;
};

struct ProfileRow {
  std::string name;
  std::string event;  ///< For a handler.
  TimeStatistics times;
};

namespace detail {

/// Times this rank's fetches, steps and handlers, on its GPU if it has one. A handler that runs within the step, or
/// within another handler, counts only for itself. Memory does not grow with the run.
class TimeProfiler {
 public:
  void attach_to(EngineBase& engine) &;

  /// For the run so far, or the latest. On a GPU they wait for its work.
  [[nodiscard]] std::vector<ProfileRow> results() const;
  [[nodiscard]] std::string table() const;

 protected:
  enum class Rows : uint8_t { ByEvent, ByHandler };
  TimeProfiler(Rows rows, ProfilerOptions options);

 private:
  class Recorder;
  std::shared_ptr<Recorder> recorder_;
};

}  // namespace detail

/// Its rows are Processing (the step), Dataflow (the fetch), and for each event the sum of its handlers.
class BasicTimeProfiler : public detail::TimeProfiler {
 public:
  explicit BasicTimeProfiler(ProfilerOptions options = {}) : TimeProfiler(Rows::ByEvent, std::move(options)) {}

  using TimeProfiler::attach_to, TimeProfiler::results, TimeProfiler::table;
};

/// Its rows are each handler at each of its events, and then Total (of those), Processing and Dataflow.
class HandlersTimeProfiler : public detail::TimeProfiler {
 public:
  explicit HandlersTimeProfiler(ProfilerOptions options = {}) : TimeProfiler(Rows::ByHandler, std::move(options)) {}

  using TimeProfiler::attach_to, TimeProfiler::results, TimeProfiler::table;
};

}  // namespace lockstep
