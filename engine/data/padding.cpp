#include <lockstep/engine/data/padding.h>

#include <ATen/ops/ones.h>

#include <lockstep/core/tensor_text.h>
#include <lockstep/engine/data/for_each_tensor.h>

namespace lockstep {

Batch PadCollate::detail_pad(std::vector<Batch> samples) const {
  std::vector<int64_t> longest;
  for (Batch& sample : samples) {
    const std::vector<NamedTensor> arguments = sample.arguments().leaves();
    const at::Tensor first = arguments.empty() ? at::Tensor() : arguments.front().tensor;
    if (!first.defined() || first.dim() == 0)
      detail::fail("PadCollate needs a sequence as each sample's first input, but got ", detail::describe(first));
    if (!sample.fields.contains(mask))
      sample.fields.add(mask, at::ones({first.size(0)}, first.options().dtype(at::kBool)));

    size_t place = 0;
    detail::for_each_tensor(sample, [&](const at::Tensor& tensor) {
      longest.resize(std::max(longest.size(), ++place));
      if (tensor.dim() > 0) longest[place - 1] = std::max(longest[place - 1], tensor.size(0));
    });
  }

  for (Batch& sample : samples) {
    size_t place = 0;
    bool has_met_input = false;
    detail::for_each_tensor(sample, [&](at::Tensor& tensor) {
      const bool is_target = &tensor == &sample.targets;
      const double value = is_target ? target_padding : (std::exchange(has_met_input, true) ? 0 : padding);
      const int64_t length = longest[place++];
      if (tensor.dim() == 0 || tensor.size(0) == length) return;
      if (value < 0 && !tensor.is_signed())
        detail::fail("PadCollate cannot pad ", detail::describe(tensor), " with ", value, ". Convert it to int64");
      std::vector<int64_t> shape = tensor.sizes().vec();
      shape[0] = length;
      const at::Tensor padded = tensor.new_full(shape, value);
      padded.narrow(0, 0, tensor.size(0)).copy_(tensor);
      tensor = padded;
    });
  }
  return detail::stack(samples);
}

}  // namespace lockstep
