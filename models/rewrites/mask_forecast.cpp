#include <lockstep/models/rewrites/mask_forecast.h>

#include <algorithm>

#include <ATen/ops/zeros.h>

#include <lockstep/torch_internals/host_copy.h>
#include <lockstep/torch_internals/tensors.h>

namespace lockstep::detail::exported {

MaskForecast::MaskForecast(const HostSlicer& slicer, const std::vector<ValueId>& masks,
                           std::vector<std::optional<MaskTerms>> terms)
    : terms_(std::move(terms)) {
  const HostSlice slice = slicer.slice_for(masks).value();
  sources_.assign(slice.inputs.begin(), slice.inputs.end());
  for (const ValueId id : slice.constants) {
    sources_.push_back(id);
    constants_.push_back({slicer.constant(id).detach(), version_of(slicer.constant(id))});
  }
  for (const ValueId id : slice.shapes) shapes_.push_back(slicer.value(id));
  digests_ = slicer.graph_for(slice, slicer.digests_of(slice, masks));
  masks_ = slicer.graph_for(slice, masks);
  std::vector<ValueId> operands;
  for (const std::optional<MaskTerms>& each : terms_) {
    if (each) std::ranges::copy(each->operands(), std::back_inserter(operands));
  }
  operands_ = slicer.graph_for(slice, operands);
}

bool MaskForecast::add_sources(const Stack& sources, Stack& arguments) const {
  const size_t inputs = sources.size() - constants_.size();
  for (size_t place = 0; place < inputs; ++place) {
    const at::Tensor on_host = host_copy_of(sources[place].toTensor());
    if (!on_host.defined()) return false;
    arguments.emplace_back(on_host);
  }
  for (size_t place = inputs; const Constant& constant : constants_) {
    // The model's other graph may write to it.
    if (version_of(sources[place++].toTensor()) != constant.version) return false;
    arguments.emplace_back(constant.on_host);
  }
  return true;
}

bool MaskForecast::add_shapes(const Sizes& sizes, Stack& arguments, Key& key) const {
  for (const Value& value : shapes_) {
    std::vector<int64_t> shape;
    for (const Size& size : value.meta.sizes) {
      const std::optional<int64_t> extent = size.evaluate(sizes);
      if (!extent) return false;
      shape.push_back(*extent);
    }
    key.insert(key.end(), shape.begin(), shape.end());
    arguments.push_back(value.kind == Value::Kind::Int ? c10::IValue(shape.at(0))
                                                       : at::zeros({}, value.meta.type).expand(shape));
  }
  return true;
}

bool MaskForecast::add_digests(const Stack& arguments, Key& key) const {
  for (const c10::IValue& result : run_on_host(digests_, arguments)) {
    const at::Tensor& digest = result.toTensor();
    if (digest.numel() == 0) return false;
    const at::Tensor first = digest.flatten()[0];
    if (!digest.eq(first).all().item<bool>()) return false;
    key.insert(key.end(), digest.sizes().begin(), digest.sizes().end());
    key.push_back(first.item<double>());
  }
  return true;
}

std::vector<MaskKind> MaskForecast::kinds(const Stack& arguments, const Key& key) {
  const std::scoped_lock lock(mutex_);
  if (const auto known = known_.find(key); known != known_.end()) return known->second;
  std::vector<MaskKind> found;
  for (const c10::IValue& mask : run_on_host(masks_, arguments)) found.push_back(layout_of_mask(mask.toTensor()).kind);
  constexpr size_t kMostShapes = size_t{1} << 16U;
  if (known_.size() == kMostShapes) known_.clear();
  return known_[key] = found;
}

void MaskForecast::follow_terms(const Stack& arguments, std::vector<MaskLayout>& layouts) const {
  const Stack operands = run_on_host(operands_, arguments);
  for (size_t mask = 0, used = 0; mask < terms_.size(); ++mask) {
    if (!terms_[mask]) continue;
    const auto own = std::span(operands).subspan(used, terms_[mask]->operands().size());
    used += own.size();
    if (layouts[mask].needs_mask()) layouts[mask] = terms_[mask]->layout(own);
  }
}

std::vector<MaskLayout> MaskForecast::layouts(const Stack& sources, const Call& call) try {
  std::vector<MaskLayout> layouts(terms_.size());
  Stack arguments;
  Key key;
  if (!add_sources(sources, arguments) || !add_shapes(call.sizes, arguments, key)) return layouts;
  if (add_digests(arguments, key)) {
    for (size_t mask = 0; const MaskKind kind : kinds(arguments, key)) layouts[mask++].kind = kind;
  }
  if (!call.device.is_cpu() && std::ranges::any_of(layouts, &MaskLayout::needs_mask)) follow_terms(arguments, layouts);
  return layouts;
} catch (const c10::Error&) {
  // The graph itself either meets the same error, or has been made to bear this case, as with a share of no rows.
  return std::vector<MaskLayout>(terms_.size());
}

}  // namespace lockstep::detail::exported
