#pragma once

#include <cstddef>
#include <functional>
#include <string_view>
#include <vector>

#include <lockstep/formats/state_dict.h>

namespace lockstep {

/// What trainers, handlers and checkpoints need of an optimizer. See ShardedOptimizer and TorchOptimizer.
class Optimizer {
 public:
  virtual ~Optimizer() = default;

  /// Call it on every rank, after the model's `backward`.
  virtual void step() = 0;
  virtual void zero_grad() = 0;

  [[nodiscard]] virtual size_t group_count() const = 0;

  /// One of a group's options, by the name under which it is saved: "lr", "momentum", "weight_decay", "beta1" and so
  /// on. A name that this optimizer lacks is an error. Set the same value on every rank.
  [[nodiscard]] virtual double option(size_t group, std::string_view name) const = 0;
  virtual void set_option(size_t group, std::string_view name, double value) = 0;

  [[nodiscard]] double learning_rate(size_t group) const { return option(group, "lr"); }
  void set_learning_rate(size_t group, double rate) { set_option(group, "lr", rate); }

  /// Each group's options, and each parameter's state under its name. Both are called on every rank, and the state is
  /// whole on rank 0.
  [[nodiscard]] virtual StateDict state_dict() const = 0;
  virtual void load_state_dict(const StateDict& state) = 0;

  /// For checkpoints. Empty unless the state is sharded: see `TrackingDetails::save_shares`.
  [[nodiscard]] virtual std::function<StateDict()> detail_sharded_saver() const { return {}; }
};

namespace detail {

void check_group(const Optimizer& optimizer, size_t group);
[[noreturn]] void fail_on_option(std::string_view name, const std::vector<std::string_view>& known);

// The names under which checkpoints hold an optimizer.
std::string group_key(size_t group, std::string_view option);
std::string state_key(std::string_view parameter, std::string_view entry);

/// Throws a list of the differences unless `saved` has the names, shapes, types and parameter groups of `wanted`.
void check_optimizer_state(const StateDict& wanted, const StateDict& saved);

}  // namespace detail
}  // namespace lockstep
