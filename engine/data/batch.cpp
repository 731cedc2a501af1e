#include <lockstep/engine/data/batch.h>

#include <algorithm>
#include <array>
#include <ranges>

#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>

#include <lockstep/core/error.h>
#include <lockstep/core/tensor_text.h>

namespace lockstep {
namespace {

std::vector<NamedTensor> tensors_of(const Batch& batch) {
  return TensorTree{{"inputs", batch.inputs}, {"targets", batch.targets}, {"fields", batch.fields}}.leaves();
}

/// Each tensor of the samples, joined by `join_column`. They must all have the same ones, whose shapes agree from
/// `first_dim` on.
Batch joined(const std::vector<Batch>& samples, size_t first_dim, const char* advice,
             at::Tensor (*join_column)(at::TensorList)) {
  if (samples.empty()) return {};
  const std::vector<NamedTensor> first = tensors_of(samples.front());
  const auto list = [](const std::vector<NamedTensor>& tensors) {
    return detail::join(tensors | std::views::transform([](const NamedTensor& it) { return printable(it.name); }));
  };
  std::vector<std::vector<at::Tensor>> columns(first.size());
  for (const Batch& sample : samples) {
    const std::vector<NamedTensor> tensors = tensors_of(sample);
    if (!std::ranges::equal(tensors, first, {}, &NamedTensor::name, &NamedTensor::name))
      detail::fail("samples of [", list(first), "] and of [", list(tensors), "] cannot be stacked");
    for (size_t place = 0; place < first.size(); ++place) {
      if (tensors[place].tensor.sizes().slice(first_dim) != first[place].tensor.sizes().slice(first_dim))
        detail::fail(detail::describe(first[place].tensor), " and ", detail::describe(tensors[place].tensor), advice);
      columns[place].push_back(tensors[place].tensor);
    }
  }
  Batch all = samples.front();
  auto column = columns.begin();
  all.for_each_tensor([&](at::Tensor& tensor) {
    if (tensor.defined()) tensor = join_column(*column++);
  });
  return all;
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
  if (batch.packing) batch.packing->lengths.clear();
  return batch;
}

Batch detail::stack(const std::vector<Batch>& samples) {
  return joined(samples, 0, " cannot be stacked. Give the DataLoader a collate function that pads them",
                [](at::TensorList column) { return at::stack(column); });
}

Batch detail::join_in_one_row(const std::vector<Batch>& samples) {
  return joined(samples, 1, " cannot be packed, since they differ in more than their lengths",
                [](at::TensorList column) { return at::cat(column).unsqueeze(0); });
}

}  // namespace lockstep
