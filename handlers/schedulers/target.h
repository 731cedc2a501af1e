#pragma once

#include <optional>
#include <string>
#include <vector>

#include <lockstep/engine/engine_base.h>

namespace lockstep::detail {

/// What a scheduler sets: one option of some of an optimizer's groups.
class SchedulerTarget {
 public:
  SchedulerTarget(Optimizer* optimizer, std::string option, std::optional<size_t> group, std::string history)
      : optimizer_(optimizer), option_(std::move(option)), only_group_(group), history_(std::move(history)) {}

  /// Takes the engine's optimizer if it has none, and throws unless that has the groups and the option.
  void bind(const EngineBase& engine);

  [[nodiscard]] size_t size() const { return only_group_ ? 1 : optimizer_->group_count(); }

  /// The number in the optimizer of its group at `index`.
  [[nodiscard]] size_t group(size_t index) const { return only_group_.value_or(index); }

  /// The index here of the optimizer's `group`, if that is among them.
  [[nodiscard]] std::optional<size_t> index_of(size_t group) const;

  /// Whether both set one option of one optimizer, in whichever groups.
  [[nodiscard]] bool is_akin_to(const SchedulerTarget& other) const {
    return optimizer_ == other.optimizer_ && option_ == other.option_;
  }

  [[nodiscard]] std::vector<double> read() const;
  void write(const std::vector<double>& values) const;

  /// Adds the values to the parameter history, if that is kept.
  void record(const std::vector<double>& values, State& state) const;

 private:
  Optimizer* optimizer_;
  std::string option_;
  std::optional<size_t> only_group_;
  std::string history_;
};

}  // namespace lockstep::detail
