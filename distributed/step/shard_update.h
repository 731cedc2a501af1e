#pragma once

#include <algorithm>
#include <functional>
#include <optional>
#include <vector>

#include <ATen/core/Tensor.h>

#include <lockstep/distributed/arithmetic/fused_step.h>

// An optimizer's step, as it is handed to an Updater.

namespace lockstep::detail {

/// What a rank keeps for the elements of one parameter that it updates. The tensors are flat, and at least float32.
struct ShardState {
  std::vector<at::Tensor> tensors;  ///< The rule's own, such as Adam's moments.

  /// For a 16-bit parameter, its values before they were rounded. An element that no longer rounds to the parameter's
  /// is out of date, and gives way to that. So edits of the parameter need no notice, and zeroes are a valid start.
  at::Tensor master;

  int64_t steps = 0;  ///< Before the present one.

  /// `steps` without those that the device skipped before the host knew. Undefined until a device counts them.
  at::Tensor steps_on_device;

  /// A new tensor of `master`, brought up to date with `parameter`.
  [[nodiscard]] at::Tensor current_master(const at::Tensor& parameter) const {
    return master.where(master.to(parameter.scalar_type()).eq(parameter), parameter);
  }
};

/// A slot whose rule has fused kernels. Each rank updates its own shard.
struct FusedShard {
  size_t slot;
  size_t group;  ///< Those of one group have the same options.
  FusedStep step;
  ShardState* state;
};

/// A slot whose rule is made of ATen's operators.
struct RuleShard {
  size_t slot;

  /// The one rank that updates all of it. Without one, each updates its own shard.
  std::optional<int> owner;

  /// Updates `parameter` in place. Both are this rank's elements, flat; `gradient` is at least float32, and a copy.
  std::function<void(const at::Tensor& parameter, const at::Tensor& gradient)> apply;
};

struct ShardUpdate {
  /// Of all that the ranks must agree on. If it differs, the update throws before it has changed anything.
  uint64_t fingerprint = 0;

  std::vector<FusedShard> fused;
  std::vector<RuleShard> by_rule;

  [[nodiscard]] bool has_owners() const {
    return std::ranges::any_of(by_rule, [](const RuleShard& shard) { return shard.owner.has_value(); });
  }
};

}  // namespace lockstep::detail
