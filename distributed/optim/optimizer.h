#pragma once

#include <cstddef>

#include <lockstep/core/state_dict.h>

namespace lockstep {

/// What trainers, handlers and checkpoints need of an optimizer. See sgd.h, adamw.h and torch_optimizer.h.
class Optimizer {
 public:
  virtual ~Optimizer() = default;

  /// Call it on every rank, after the model's `backward`.
  virtual void step() = 0;
  virtual void zero_grad() = 0;

  [[nodiscard]] virtual size_t group_count() const = 0;
  [[nodiscard]] virtual double learning_rate(size_t group) const = 0;

  /// Call it with the same value on every rank.
  virtual void set_learning_rate(size_t group, double rate) = 0;

  /// Each group's options, and each parameter's state under its name. Both are called on every rank, and the state is
  /// whole on rank 0.
  [[nodiscard]] virtual StateDict state_dict() const = 0;
  virtual void load_state_dict(const StateDict& state) = 0;
};

namespace detail {

/// Throws a list of the differences unless `saved` has the names, shapes, types and parameter groups of `wanted`.
void check_optimizer_state(const StateDict& wanted, const StateDict& saved);

}  // namespace detail
}  // namespace lockstep
