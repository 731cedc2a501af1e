#include <lockstep/engine/data/dataset.h>

#include <algorithm>
#include <set>

#include <ATen/ops/empty.h>

#include <lockstep/core/tensor_text.h>

namespace lockstep {

using detail::describe;

TensorDataset::TensorDataset(at::Tensor inputs, at::Tensor targets) : all_{std::move(inputs), std::move(targets)} {
  check();
}

void TensorDataset::check() {
  std::vector<std::string> shapes;
  std::set<int64_t> rows;
  all_.for_each_tensor([&](const at::Tensor& tensor) {
    if (!tensor.defined()) return;
    shapes.push_back(describe(tensor));
    rows.insert(tensor.dim() > 0 ? tensor.size(0) : -1);
  });
  if (all_.arguments().empty() || rows.size() != 1 || rows.contains(-1)) {
    detail::fail("TensorDataset needs a row for each sample in the inputs and in any targets, but they are ",
                 all_.arguments().empty() ? "missing" : detail::join(shapes, " and "));
  }
}

Batch TensorDataset::fetch(const BatchRequest& request) const {
  const at::Tensor indices = at::empty({std::ssize(request.indices)}, at::kLong);
  std::ranges::copy(request.indices, indices.data_ptr<int64_t>());
  Batch batch = all_;
  batch.for_each_tensor([&](at::Tensor& tensor) {
    if (tensor.defined()) tensor = tensor.index_select(0, upload(indices, tensor.device()));
  });
  return batch;
}

}  // namespace lockstep
