#pragma once

#include <functional>
#include <vector>

#include <lockstep/engine/dataflow/report.h>
#include <lockstep/engine/engine_base.h>

namespace lockstep {

struct DataflowOptions {
  /// From 1 to ten million. The data starts again if it has fewer batches.
  int64_t iterations = 100;

  /// Also uploads each batch from pageable memory, for comparison. That does not count in the rates.
  bool compare_pageable = false;
};

namespace detail {

/// The part of DataflowBenchmark that does not depend on the batch type.
class DataflowMeter {
 public:
  explicit DataflowMeter(const DataflowOptions& options);

  void attach_to(EngineBase& engine) &;

  /// Times the way of one batch's tensors to the device, or `prepare` in its place.
  void measure(const EngineBase& engine, int64_t samples, const std::vector<at::Tensor>& tensors,
               const std::function<void()>& prepare);

  [[nodiscard]] const DataflowOptions& options() const { return options_; }
  [[nodiscard]] const DataflowReport& report() const { return report_; }

 private:
  void show_progress(const EngineBase& engine);
  void gather(const EngineBase& engine);

  DataflowOptions options_;
  Seconds fetch_start_{0};
  Seconds last_shown_{0};
  std::vector<BatchCost> costs_;
  DataflowReport report_;
};

}  // namespace detail
}  // namespace lockstep
