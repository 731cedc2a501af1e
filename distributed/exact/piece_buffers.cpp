#include <lockstep/distributed/exact/piece_buffers.h>

#include <mutex>

#include <lockstep/distributed/collectives/dispatch.h>
#include <lockstep/distributed/step/step.h>
#include <lockstep/formats/weights.h>

namespace lockstep::detail {
namespace {

std::mutex registry_mutex;
std::vector<std::pair<std::weak_ptr<Step>, std::weak_ptr<ModuleAccess>>> wrapped_models;

/// Writing to these spoils no graph that has saved a constant one.
TensorMap writable_buffers(const ModuleAccess& module) {
  TensorMap buffers;
  for (const auto& [name, buffer] : module.buffers()) buffers[name] = distinct_elements(buffer, buffer).variable_data();
  return buffers;
}

/// Null if it has none of that name, shape and type.
const at::Tensor* counterpart(const TensorMap& values, const std::string& name, const at::Tensor& buffer) {
  const auto found = values.find(name);
  const bool is_alike =
      found != values.end() && found->second.sizes() == buffer.sizes() && found->second.dtype() == buffer.dtype();
  return is_alike ? &found->second : nullptr;
}

}  // namespace

void PieceBuffers::add_model(const std::shared_ptr<Step>& step, const std::shared_ptr<ModuleAccess>& module) {
  const std::scoped_lock lock(registry_mutex);
  std::erase_if(wrapped_models, [](const auto& model) { return model.first.expired(); });
  wrapped_models.emplace_back(step, module);
}

PieceBuffers::PieceBuffers(const void* group) {
  const std::scoped_lock lock(registry_mutex);
  for (const auto& wrapped : wrapped_models) {
    const std::shared_ptr<Step> step = wrapped.first.lock();
    const std::shared_ptr<ModuleAccess> module = wrapped.second.lock();
    if (!step || !module || &Dispatch::group(step->world()) != group) continue;
    TensorMap first = writable_buffers(*module);
    for (auto& [name, buffer] : first) buffer = buffer.clone();
    if (!first.empty()) models_.push_back({step->world(), module, std::move(first)});
  }
}

void PieceBuffers::rewind(bool keeps_changes) {
  for (Model& model : models_) {
    for (const auto& [name, buffer] : writable_buffers(*model.module)) {
      const at::Tensor* const first = counterpart(model.first, name, buffer);
      if (first == nullptr) continue;
      if (keeps_changes && !buffer.equal(*first)) model.changed[name] = buffer.clone();
      buffer.copy_(*first);
    }
  }
}

void PieceBuffers::adopt_changes() const {
  for (const Model& model : models_) {
    TensorMap changed = model.changed;
    const std::string bytes = model.world.labelled("the buffers after a batch")
                                  .broadcast(changed.empty() ? "" : EncodedSafetensors({.tensors = changed}).bytes());
    if (!bytes.empty() && changed.empty()) changed = decode_safetensors(bytes).tensors;
    if (changed.empty()) continue;
    for (const auto& [name, buffer] : writable_buffers(*model.module)) {
      if (const at::Tensor* const values = counterpart(changed, name, buffer)) buffer.copy_(*values);
    }
  }
}

}  // namespace lockstep::detail
