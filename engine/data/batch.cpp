#include <lockstep/engine/data/batch.h>

#include <algorithm>
#include <array>
#include <ranges>

#include <ATen/ops/stack.h>

#include <lockstep/core/error.h>
#include <lockstep/core/tensor_text.h>

namespace lockstep {
namespace {

std::vector<NamedTensor> tensors_of(const Batch& batch) {
  return TensorTree{{"inputs", batch.inputs}, {"targets", batch.targets}, {"fields", batch.fields}}.leaves();
}

}  // namespace

Batch Batch::from_fields(const TensorTree& all) {
  constexpr std::array kTargetNames{"labels", "targets", "label", "target"};
  const auto* const named = std::ranges::find_if(kTargetNames, [&](const char* name) { return all.contains(name); });
  const bool has_names = std::ranges::any_of(std::views::iota(size_t{0}, all.size()),
                                             [&](size_t place) { return !all.name(place).empty(); });
  TensorTree arguments;
  at::Tensor targets;
  for (size_t place = 0; place < all.size(); ++place) {
    const std::string name = all.name(place);
    if (has_names ? named != kTargetNames.end() && name == *named : place > 0 && place + 1 == all.size()) {
      if (!all[place].empty()) targets = all[place].tensor();
    } else {
      arguments.add(name, all[place]);
    }
  }
  return from_arguments(arguments, targets);
}

Batch Batch::from_arguments(const TensorTree& arguments, at::Tensor targets) {
  Batch batch{.targets = std::move(targets)};
  if (!arguments.empty() && arguments.name(0).empty() && arguments[0].is_tensor()) batch.inputs = arguments[0].tensor();
  for (size_t place = batch.inputs.defined() ? 1 : 0; place < arguments.size(); ++place)
    batch.fields.add(arguments.name(place), arguments[place]);
  return batch;
}

TensorTree Batch::arguments() const {
  TensorTree all;
  if (inputs.defined()) all.add("", inputs);
  for (size_t place = 0; place < fields.size(); ++place) all.add(fields.name(place), fields[place]);
  return all;
}

Batch detail::without_rows(Batch batch) {
  batch.for_each_tensor([](at::Tensor& tensor) {
    if (tensor.defined() && tensor.dim() > 0) tensor = tensor.narrow(0, 0, 0).clone();
  });
  return batch;
}

Batch detail::stack(const std::vector<Batch>& samples) {
  if (samples.empty()) return {};
  const std::vector<NamedTensor> first = tensors_of(samples.front());
  const auto list = [](const std::vector<NamedTensor>& tensors) {
    return join(tensors | std::views::transform([](const NamedTensor& it) { return printable(it.name); }));
  };
  std::vector<std::vector<at::Tensor>> columns(first.size());
  for (const Batch& sample : samples) {
    const std::vector<NamedTensor> tensors = tensors_of(sample);
    if (!std::ranges::equal(tensors, first, {}, &NamedTensor::name, &NamedTensor::name))
      fail("samples of [", list(first), "] and of [", list(tensors), "] cannot be stacked");
    for (size_t place = 0; place < first.size(); ++place) {
      if (tensors[place].tensor.sizes() != first[place].tensor.sizes()) {
        fail(describe(first[place].tensor), " and ", describe(tensors[place].tensor),
             " cannot be stacked. Give the DataLoader a collate function that pads them");
      }
      columns[place].push_back(tensors[place].tensor);
    }
  }
  Batch stacked = samples.front();
  auto column = columns.begin();
  stacked.for_each_tensor([&](at::Tensor& tensor) {
    if (tensor.defined()) tensor = at::stack(*column++);
  });
  return stacked;
}

}  // namespace lockstep
