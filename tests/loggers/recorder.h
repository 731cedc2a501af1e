#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <lockstep/trackers/logger.h>

#include "support/testing.h"

namespace lockstep::testing {

using Series = std::vector<std::pair<int64_t, double>>;

/// A tracker that keeps what it gets. Read it after the logger's `flush` or `finish`.
struct Recorder : Tracker {
  [[nodiscard]] std::string name() const override { return "recorder"; }
  [[nodiscard]] bool has_histograms() const override { return true; }

  std::string open(TrackerRun& opened) override {
    run = &opened;
    run_id = opened.id;
    return "";
  }

  void write_scalars(std::span<const ScalarPoint> points) override {
    if (before_write) before_write(points);
    for (const ScalarPoint& point : points) series[point.name].emplace_back(point.step, point.value);
  }

  void write_histograms(std::span<const HistogramPoint> points) override {
    for (const HistogramPoint& point : points) histograms[point.name] = point;
  }

  void write_parameters(const RunParameters& /*all*/) override {}
  void close(RunStatus final_status) override { status = final_status; }

  std::function<void(std::span<const ScalarPoint>)> before_write;
  TrackerRun* run = nullptr;
  std::string run_id;
  std::map<std::string, Series> series;
  std::map<std::string, HistogramPoint> histograms;
  std::optional<RunStatus> status;
};

/// A logger with a recorder, in a folder of its own.
struct Recorded {
  /// All that rank 0 has logged. The other ranks have nothing.
  [[nodiscard]] std::map<std::string, Series> series() const {
    EXPECT_TRUE(logger.flush());
    return recorder->series;
  }

  TemporaryFolder folder;
  std::shared_ptr<Recorder> recorder = std::make_shared<Recorder>();
  Logger logger{world(), {.folder = folder.path(), .own_trackers = {recorder}}};
};

}  // namespace lockstep::testing
