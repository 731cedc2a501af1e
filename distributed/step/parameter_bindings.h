#pragma once

#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include <lockstep/distributed/parallel/module_access.h>
#include <lockstep/distributed/step/buckets.h>
#include <lockstep/torch_internals/loss_graph.h>
#include <lockstep/torch_internals/tensors.h>

namespace lockstep::detail {

/// Which slot each of a model's parameters has, and the checks that the model still is as it was wrapped.
class ParameterBindings {
 public:
  ParameterBindings(std::shared_ptr<const ModuleAccess> module, const Buckets& memory);

  /// Nothing for a parameter that was frozen when wrapped. Throws if it is not the model's.
  [[nodiscard]] std::optional<size_t> slot_of(const at::Tensor& parameter) const;

  /// Of the parameters that were frozen when wrapped.
  [[nodiscard]] int64_t frozen_bytes() const;

  /// Throws if a parameter has been moved, replaced, added or thawed. Listing a model's parameters is slow, so it is
  /// done if the loss has a `stray_leaf`, which a new parameter would be, and otherwise in only a few of the calls.
  void check(bool has_stray_leaf);

 private:
  struct Binding {
    NamedTensor parameter;
    std::pair<const void*, uintptr_t> place;
    std::optional<size_t> slot;
  };

  static void check_binding(const Binding& binding, const at::Tensor& present);

  std::shared_ptr<const ModuleAccess> module_;
  std::vector<Binding> bindings_;
  std::unordered_map<TensorId, std::optional<size_t>> slots_;
  uint64_t checks_ = 0;
};

/// The tensors of `graph` that require a gradient, and that no DataParallel holds.
std::vector<at::Tensor> find_stray_leaves(const LossGraph& graph);

}  // namespace lockstep::detail
