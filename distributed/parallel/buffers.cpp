#include <lockstep/distributed/parallel/buffers.h>

#include <algorithm>
#include <set>

#include <lockstep/core/log.h>
#include <lockstep/core/tensor_text.h>
#include <lockstep/formats/weights.h>
#include <lockstep/torch_internals/deferred_tensor.h>

namespace lockstep::detail {
namespace {

std::string outline_of(const NamedTensor& buffer) {
  return concat(quote(buffer.name), ' ', describe(buffer.tensor));
}

bool has_outgrown(const at::Tensor& later, const at::Tensor& earlier) {
  return later.numel() > earlier.numel() &&
         (earlier.numel() == 0 || std::ranges::equal(later.sizes(), earlier.sizes(), std::greater_equal()));
}

/// Whether `own` is `saved` with more at its ends.
bool extends(const at::Tensor& own, const at::Tensor& saved) {
  if (!has_outgrown(own, saved) || own.dtype() != saved.dtype()) return false;
  return saved.numel() == 0 || own.as_strided(saved.sizes(), own.strides()).cpu().equal(saved.cpu());
}

}  // namespace

std::vector<NamedTensor> common_buffers(const World& world, const ModuleAccess& module) {
  std::vector<NamedTensor> buffers = module.buffers();
  std::string own;
  for (const NamedTensor& buffer : buffers) own += outline_of(buffer) + '\n';
  for (const std::string& other : world.labelled("the buffers' shapes").all_gather(own)) {
    if (other == own) continue;
    const std::vector<std::string> lines = split(other, '\n');
    const std::set<std::string> held(lines.begin(), lines.end());
    std::erase_if(buffers, [&](const NamedTensor& buffer) { return !held.contains(outline_of(buffer)); });
  }
  return buffers;
}

void load_growing_buffers(const ModuleAccess& module, const TensorMap& weights, TensorMap saved) {
  TensorMap targets = weights;
  std::vector<NamedTensor> grown = module.buffers();
  for (const auto& [name, buffer] : grown) {
    if (!saved.contains(name)) continue;
    saved[name] = with_memory(saved[name]);  // Reading it may be a collective, and only some ranks compare it.
    if (extends(buffer, saved[name])) targets[name] = buffer.new_empty(saved[name].sizes());
  }
  std::erase_if(grown, [&](const NamedTensor& buffer) {
    return !saved.contains(buffer.name) || !has_outgrown(saved.at(buffer.name), buffer.tensor);
  });
  for (const auto& [name, buffer] : grown) targets[name] = buffer.new_empty(saved.at(name).sizes());
  copy_by_name(targets, saved, "the saved model");
  for (const auto& [name, buffer] : grown) {
    log::info("The buffer ", quote(name), " grows from ", describe(buffer), " to the saved ", describe(targets[name]));
    buffer.set_data(targets[name]);
  }
}

}  // namespace lockstep::detail
