#pragma once

// Weights & Biases: what the run file of wandb_offline.cpp and the requests of wandb_online.cpp share.

#include <lockstep/trackers/backends/built_in.h>

namespace lockstep::detail {

std::shared_ptr<Tracker> make_offline_wandb(const Variables& settings);
std::shared_ptr<Tracker> make_online_wandb(const Variables& settings, const std::string& api_key);

std::string wandb_address_in(const Variables& variables);

/// The variable, or else what `wandb login` wrote to the netrc file for this server.
std::string wandb_api_key_in(const Variables& variables);

/// Chooses the run's names, and turns points into rows.
class Wandb : public Tracker {
 public:
  explicit Wandb(Variables settings) : variables(std::move(settings)) {}

  [[nodiscard]] std::string name() const final { return "wandb"; }
  [[nodiscard]] bool keeps_later_points() const override { return true; }
  [[nodiscard]] bool has_histograms() const final { return true; }

  void write_scalars(std::span<const ScalarPoint> points) final;
  void write_histograms(std::span<const HistogramPoint> points) final;

 protected:
  /// Keys and their values as text, which is JSON but for a bare NaN or Infinity.
  using Row = std::map<std::string, std::string>;

  /// W&B's own `_step` cannot go back, so it counts rows. This key holds the real step, and is every chart's x axis.
  static constexpr const char* kStepKey = "global_step";

  /// A stop is told by the status with which a shell reports SIGTERM.
  static int exit_code(RunStatus status);

  void choose_names(TrackerRun& opened);

  /// Names that begin with '_' are W&B's own.
  std::string key_of(const char* kind, const std::string& original);

  /// `latest` has the last value of each key in `rows`, and `new_keys` those that need an x axis.
  virtual void write_rows(const std::vector<Row>& rows, const Row& latest,
                          const std::vector<std::string>& new_keys) = 0;

  Variables variables;
  TrackerRun* run = nullptr;
  std::string id;
  std::string project;
  std::string title;
  std::string entity;
  std::vector<std::string> tags;
  int64_t next_row = 0;

 private:
  template <class Point>
  void write(std::span<const Point> points);

  std::map<std::string, std::string> keys_;
};

}  // namespace lockstep::detail
