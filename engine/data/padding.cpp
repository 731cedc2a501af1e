#include <lockstep/engine/data/padding.h>

#include <algorithm>

#include <ATen/ops/ones.h>

#include <lockstep/core/tensor_text.h>
#include <lockstep/engine/data/for_each_tensor.h>

namespace lockstep {
namespace {

/// In the order in which `for_each_tensor` meets them.
std::vector<std::string> names_of_tensors(const Batch& sample) {
  std::vector<std::string> names;
  if (sample.inputs.defined()) names.emplace_back("inputs");
  if (sample.targets.defined()) names.emplace_back("targets");
  for (const NamedTensor& field : sample.fields.leaves()) names.push_back(field.name);
  return names;
}

void round_up(std::vector<int64_t>& lengths, const Batch& sample, const PadCollate& options) {
  const std::vector<std::string> names = names_of_tensors(sample);
  for (const std::string& name : options.fixed_length) {
    if (std::ranges::count(names, name) == 0) {
      detail::fail("PadCollate's fixed_length names ", quote(name), ", but the samples have [",
                   printable(detail::join(names)), ']');
    }
  }
  for (size_t place = 0; place < names.size(); ++place) {
    if (std::ranges::count(options.fixed_length, names[place]) == 0)
      lengths.at(place) += (options.multiple_of - lengths.at(place) % options.multiple_of) % options.multiple_of;
  }
}

}  // namespace

Batch PadCollate::detail_pad(std::vector<Batch> samples) const {
  if (multiple_of < 1) detail::fail("PadCollate's multiple_of must be 1 or more, not ", multiple_of);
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
  if (!samples.empty()) round_up(longest, samples.front(), *this);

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
