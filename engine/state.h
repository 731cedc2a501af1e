#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <ATen/core/Tensor.h>

#include <lockstep/core/text.h>
#include <lockstep/engine/division.h>

namespace lockstep {

/// A metric's result: a number, or a tensor such as one value for each class.
class MetricValue {
 public:
  MetricValue(double number = 0) : number_(number) {}  // NOLINT(google-explicit-constructor)
  MetricValue(const at::Tensor& tensor);               // NOLINT(google-explicit-constructor)

  [[nodiscard]] bool is_number() const { return !tensor_.defined(); }

  /// Throws unless it is a number.
  operator double() const;  // NOLINT(google-explicit-constructor)
  [[nodiscard]] at::Tensor tensor() const;

  /// Only copies share it, so it tells a new result from an old one that is equal.
  [[nodiscard]] uint64_t detail_serial() const { return serial_; }

 private:
  static inline std::atomic<uint64_t> latest_serial = 0;

  double number_ = 0;
  at::Tensor tensor_;
  uint64_t serial_ = ++latest_serial;
};

/// The numbers in a step's output, for the progress bar and loggers.
using NamedValues = std::vector<std::pair<std::string, double>>;

struct Times {
  Seconds epoch{0};  ///< The latest whole epoch, set before EpochCompleted.
  Seconds run{0};    ///< The latest call of `run`, set before Completed.

  // Totals for the run in this process. They stay 0 unless `Engine::time_iterations` was called.
  // On a GPU the first two come from its events, so they lag the host until the epoch's last iteration is over.
  Seconds fetch{0};
  Seconds step{0};
  int64_t steps = 0;      ///< How many those are the totals of.
  Seconds iterations{0};  ///< Whole iterations, with their handlers. It moves on together with `State::samples`.
};

/// Where a run stands. It is the same on all ranks, apart from the times, the batch and the output.
struct State {
  virtual ~State() = default;

  int64_t iteration = 0;  ///< Counts across epochs, from 1.
  int64_t epoch = 0;
  int64_t iteration_in_epoch = 0;
  std::optional<int64_t> epoch_length;
  std::optional<int64_t> max_epochs;
  std::optional<int64_t> max_iterations;

  /// The samples of all ranks in finished iterations, if batches can be counted. See `sample_count`.
  int64_t samples = 0;

  /// Whether this call of `run` continues from a checkpoint or an earlier call.
  bool resumed = false;

  std::map<std::string, MetricValue> metrics;

  /// For each scheduled value, one entry for each event, holding each parameter group's value.
  std::map<std::string, std::vector<std::vector<double>>> parameter_history;

  Times times;

  /// During ExceptionRaised, what was thrown.
  std::exception_ptr exception;

  /// A supervised trainer's, which its outputs repeat until the next optimizer step.
  at::Tensor detail_latest_loss;

  /// What the step takes, until the next fetch.
  detail::AnyPieces detail_pieces;
};

namespace detail {

template <class Batch, class Output>
struct TypedState : State {
  std::optional<Batch> batch;    ///< From GetBatchCompleted until the next fetch.
  std::optional<Output> output;  ///< From IterationCompleted until the next iteration.
};

}  // namespace detail
}  // namespace lockstep
