#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace lockstep {

/// Of one duration over a benchmark's batches, in milliseconds.
struct Spread {
  double median = 0;
  double p95 = 0;
  double max = 0;
};

/// For one rank, or for all. The rates are over the time spent waiting, pinning and uploading, and for all ranks over
/// that of the slowest.
struct DataflowFigures {
  double batches_per_second = 0;
  double samples_per_second = 0;
  double bytes_per_second = 0;

  Spread wait;                         ///< For the loader.
  Spread pin;                          ///< Copying into pinned memory, which in training a loader's workers do.
  Spread upload;                       ///< From there to the device, or the whole of `prepare_batch`.
  double upload_bytes_per_second = 0;  ///< Over the uploads alone.

  /// Of the same batches from ordinary memory, if that was asked for.
  std::optional<Spread> pageable_upload;
};

struct DataflowReport {
  int64_t iterations = 0;

  /// What timed the uploads: "cuda" for CUDA events, or "host" for the host's clock.
  std::string timer;

  std::vector<DataflowFigures> ranks;
  DataflowFigures overall;
  int slowest_rank = 0;

  [[nodiscard]] std::string table() const;
  [[nodiscard]] std::string json() const;
};

namespace detail {

/// What one batch cost one rank. Durations are in milliseconds.
struct BatchCost {
  double samples = 0;
  double bytes = 0;
  double wait = 0;
  double pin = 0;
  double upload = 0;
  double pageable_upload = 0;
};

DataflowReport summarise_dataflow(const std::vector<std::vector<BatchCost>>& costs_by_rank, std::string timer,
                                  bool with_pageable);

}  // namespace detail
}  // namespace lockstep
