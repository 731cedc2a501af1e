#include <lockstep/engine/data/dataset.h>

#include <algorithm>

#include <ATen/ops/empty.h>
#include <ATen/ops/stack.h>

#include <lockstep/core/tensor_text.h>

namespace lockstep {

using detail::describe;

TensorDataset::TensorDataset(at::Tensor inputs, at::Tensor targets) : all_{std::move(inputs), std::move(targets)} {
  const auto rows = [](const at::Tensor& tensor) { return tensor.defined() && tensor.dim() > 0 ? tensor.size(0) : -1; };
  if (rows(all_.inputs) < 0 || (all_.targets.defined() && rows(all_.targets) != rows(all_.inputs))) {
    detail::fail("TensorDataset needs a row for each sample in the inputs and in any targets, but they are ",
                 describe(all_.inputs), " and ", describe(all_.targets));
  }
}

Batch TensorDataset::fetch(const BatchRequest& request) const {
  const at::Tensor indices = at::empty({std::ssize(request.indices)}, at::kLong);
  std::ranges::copy(request.indices, indices.data_ptr<int64_t>());
  const auto select = [&](const at::Tensor& tensor) {
    return tensor.defined() ? tensor.index_select(0, upload(indices, tensor.device())) : tensor;
  };
  return {select(all_.inputs), select(all_.targets)};
}

Batch detail::stack(const std::vector<Batch>& samples) {
  const auto stack_each = [&](at::Tensor Batch::* field) {
    std::vector<at::Tensor> tensors;
    tensors.reserve(samples.size());
    for (const Batch& sample : samples) {
      const at::Tensor& first = samples.front().*field;
      const at::Tensor& tensor = sample.*field;
      if (tensor.defined() != first.defined() || (first.defined() && tensor.sizes() != first.sizes())) {
        fail(describe(first), " and ", describe(tensor),
             " cannot be stacked. Give the DataLoader a collate function that pads them");
      }
      if (tensor.defined()) tensors.push_back(tensor);
    }
    return tensors.empty() ? at::Tensor() : at::stack(tensors);
  };
  return {stack_each(&Batch::inputs), stack_each(&Batch::targets)};
}

}  // namespace lockstep
