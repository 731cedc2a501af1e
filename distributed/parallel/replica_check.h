#pragma once

#include <vector>

#include <lockstep/distributed/step/buckets.h>

namespace lockstep::detail {

/// By more than the rounding in which two kinds of processor may differ.
bool differs_past_rounding(const at::Tensor& own, const at::Tensor& first);

/// Notices edits of a model's parameters, as `Embedding` makes with `max_norm`, and refuses those that leave
/// the ranks with different values.
class ReplicaCheck {
 public:
  ReplicaCheck(const Buckets& memory, const ModuleAccess& module);

  /// Runs an optimizer's `update`, whose edits are known to be alike on all ranks.
  template <class Update>
  void excuse(const Update& update) {
    is_edited_ = take_edits();
    update();
    note_versions();
  }

  [[nodiscard]] const std::vector<NamedTensor>& frozen() const { return frozen_; }

  /// Whether this rank has had an edit since the last call.
  [[nodiscard]] bool take_edits();

  /// A collective, for each step. Comparing sends all parameters, so of many steps in a row with edits on every rank
  /// only some do.
  void compare_if_due(const World& world, int ranks_with_edits);

 private:
  void note_versions();

  const Buckets& memory_;
  std::vector<NamedTensor> frozen_;     ///< Those that have no slot.
  std::vector<at::Tensor> parameters_;  ///< All, with their `versions_`.
  std::vector<int64_t> versions_;
  bool is_edited_ = true;  ///< An edit through `data()` shows in no version, so the first step always compares.
  uint64_t steps_with_edits_ = 0;
};

}  // namespace lockstep::detail
