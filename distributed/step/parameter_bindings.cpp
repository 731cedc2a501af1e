#include <lockstep/distributed/step/parameter_bindings.h>

#include <lockstep/core/error.h>
#include <lockstep/distributed/parallel/spot_check.h>
#include <lockstep/torch_internals/deferred_tensor.h>
#include <lockstep/torch_internals/gradient_hooks.h>

namespace lockstep::detail {

ParameterBindings::ParameterBindings(std::shared_ptr<const ModuleAccess> module, const Buckets& memory)
    : module_(std::move(module)) {
  for (size_t slot = 0; slot < memory.slots.size(); ++slot) {
    slots_[id_of(memory.slots[slot].parameter)] = slot;
  }
  for (const NamedTensor& parameter : module_->parameters()) {
    bindings_.push_back({parameter, place_of(parameter.tensor), slots_[id_of(parameter.tensor)]});
  }
}

std::optional<size_t> ParameterBindings::slot_of(const at::Tensor& parameter) const {
  const auto found = slots_.find(id_of(parameter));
  if (found == slots_.end()) fail("the optimizer was given a tensor that is not a parameter of its model");
  return found->second;
}

int64_t ParameterBindings::frozen_bytes() const {
  int64_t bytes = 0;
  for (const auto& [name, parameter] : without_repeats(module_->parameters())) {
    if (!slot_of(parameter)) bytes += parameter.numel() * parameter.element_size();
  }
  return bytes;
}

void ParameterBindings::check_binding(const Binding& binding, const at::Tensor& present) {
  if (!binding.slot && present.requires_grad()) {
    fail(quote(binding.parameter.name),
         " was frozen when DataParallel wrapped the model, so it cannot be trained. Wrap first, then freeze");
  }
  if (binding.slot && (!present.is_same(binding.parameter.tensor) || place_of(present) != binding.place)) {
    fail(quote(binding.parameter.name),
         " was moved, converted or replaced after DataParallel wrapped the model. Call to() and torch::load "
         "before wrapping; lockstep::load_weights copies in place, and works at any time");
  }
}

void ParameterBindings::check(bool has_stray_leaf) {
  const bool is_due = is_spot_check_due(++checks_);
  if (!is_due && !has_stray_leaf) {
    for (const Binding& binding : bindings_) check_binding(binding, binding.parameter.tensor);
    return;
  }
  const std::vector<NamedTensor> parameters = module_->parameters();
  if (parameters.size() != bindings_.size()) {
    fail("the model had ", bindings_.size(), " parameters when DataParallel wrapped it, and now has ",
         parameters.size(), ". Finish building it before wrapping");
  }
  for (size_t i = 0; i < parameters.size(); ++i) check_binding(bindings_[i], parameters[i].tensor);
}

std::vector<at::Tensor> find_stray_leaves(const LossGraph& graph) {
  std::vector<at::Tensor> strays = graph.leaves();
  std::erase_if(strays, [](const at::Tensor& leaf) { return listener_of(leaf) != nullptr; });
  return strays;
}

}  // namespace lockstep::detail
