#include <lockstep/torch_internals/vmap.h>

#include <ATen/functorch/BatchedTensorImpl.h>
#include <ATen/functorch/DynamicLayer.h>

namespace lockstep::detail {

namespace functorch = at::functorch;

int64_t enter_vmap(int64_t size, std::string_view randomness) {
  using Randomness = functorch::RandomnessType;
  const Randomness otherwise = randomness == "different" ? Randomness::Different : Randomness::Error;
  return functorch::initAndPushDynamicLayer(functorch::TransformType::Vmap, c10::SymInt(size),
                                            randomness == "same" ? Randomness::Same : otherwise);
}

int64_t leave_vmap() {
  return functorch::popDynamicLayerAndDeleteMetadata().layerId();
}

at::Tensor hide_dimension(const at::Tensor& tensor, int64_t dimension, int64_t level) {
  return functorch::addBatchDim(tensor, dimension, level);
}

at::Tensor show_dimension(const at::Tensor& tensor, int64_t level, int64_t size, int64_t dimension) {
  const functorch::BatchedTensorImpl* batched = functorch::maybeGetBatchedImpl(tensor);
  if (batched != nullptr && batched->level() == level) return batched->value().movedim(batched->bdim(), dimension);
  const at::Tensor once = tensor.unsqueeze(dimension);
  std::vector<int64_t> sizes = once.sizes().vec();
  sizes[c10::maybe_wrap_dim(dimension, once.dim())] = size;
  return once.expand(sizes);
}

VmapScope::VmapScope() : depth_(functorch::getDynamicLayerStack().size()) {}

VmapScope::~VmapScope() {
  while (functorch::getDynamicLayerStack().size() > depth_) leave_vmap();
}

}  // namespace lockstep::detail
