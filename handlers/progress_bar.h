#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <lockstep/engine/engine_base.h>

namespace lockstep {

namespace detail {

/// Where a progress bar draws. By default that is standard error.
struct ProgressDisplay {
  /// The width of the terminal. Where it returns none, the bar only writes lines.
  std::function<std::optional<int>()> columns;
  std::function<void(std::string_view)> write_line;
  std::function<void(std::string_view)> set_status;
};

}  // namespace detail

struct ProgressBarOptions {
  /// Shown in place of "Epoch 1/3".
  std::string description;

  /// The metrics and outputs to show. By default, all that are numbers.
  std::optional<std::vector<std::string>> values;

  /// The event that moves the bar. It follows epochs if this is an epoch's event, and iterations otherwise.
  Trigger update = Event::IterationCompleted;

  /// The event that ends one bar. It must be unfiltered, and come later than `update`.
  Trigger close = Event::EpochCompleted;

  /// Whether a finished bar stays on a terminal. A file always gets that line.
  bool persist = true;

  std::optional<detail::ProgressDisplay> detail_display;
};

/// Shows an engine's progress, on rank 0: as a live bar on a terminal, and elsewhere as plain lines, at first ten
/// seconds apart and later up to ten minutes.
class ProgressBar {
 public:
  explicit ProgressBar(ProgressBarOptions options = {});

  void attach_to(EngineBase& engine) &;

 private:
  /// The engine's counters when the present bar began.
  struct Start {
    Seconds time;
    int64_t position;
    int64_t samples;
    Times times;
  };

  void open(const EngineBase& engine);
  void update(const EngineBase& engine);
  void close(const EngineBase& engine, bool failed);
  [[nodiscard]] int64_t position(const State& state) const;
  [[nodiscard]] std::optional<int64_t> total(const State& state) const;
  [[nodiscard]] std::string render(const EngineBase& engine, const Start& start, std::optional<int> columns) const;
  [[nodiscard]] std::string render_values(const EngineBase& engine) const;

  ProgressBarOptions options_;
  detail::ProgressDisplay display_;
  bool follows_epochs_;
  bool spans_run_;
  std::optional<Start> start_;
  int64_t shown_position_ = 0;
  bool is_live_ = false;
  Seconds run_start_{0};
  Seconds last_shown_{0};
};

}  // namespace lockstep
