#include <lockstep/torch_internals/gradient_loan.h>

#include <ATen/ops/from_blob.h>
#include <c10/core/CPUAllocator.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <lockstep/torch_internals/gradient_hooks.h>

namespace lockstep::detail {
namespace {

/// A hook could keep a gradient, or a product of its own, and use it while the bucket is being written.
bool shows_gradients(torch::autograd::Node& node) {
  return !node.pre_hooks().empty() || !node.tensor_pre_hooks().empty() || !node.post_hooks().empty() ||
         !node.retains_grad_hooks().empty();
}

GradientListener* lender_behind(torch::autograd::Node* node) {
  if (node == nullptr || shows_gradients(*node)) return nullptr;
  if (const auto* leaf = dynamic_cast<torch::autograd::AccumulateGrad*>(node)) return listener_of(leaf->variable);
  return node->name() == "TBackward0" ? lender_behind(node->next_edge(0).function.get()) : nullptr;
}

}  // namespace

at::Tensor Loan::lend(const at::Tensor& place, int64_t rows) {
  at::Tensor matrix =
      at::from_blob(place.data_ptr(), {rows, place.numel() / rows}, [place](void* /*data*/) {}, place.options());
  storage_ = matrix.storage().getWeakStorageImpl();
  return matrix;
}

void Loan::recall() {
  if (!storage_) return;
  if (const auto storage = storage_->lock()) {
    storage->set_data_ptr_noswap(c10::GetCPUAllocator()->clone(storage->data(), storage->nbytes()));
  }
  storage_.reset();
}

at::Tensor borrow_for_product(const at::Tensor& left, const at::Tensor& right) {
  const auto node = torch::autograd::get_current_node();
  if (!node || c10::GradMode::is_enabled() || shows_gradients(*node)) return {};
  if (const std::string name = node->name(); name != "AddmmBackward0" && name != "MmBackward0") return {};
  for (const torch::autograd::Edge& edge : node->next_edges()) {
    GradientListener* const lender = lender_behind(edge.function.get());
    if (at::Tensor memory = lender != nullptr ? lender->lend_for(left, right) : at::Tensor(); memory.defined()) {
      return memory;
    }
  }
  return {};
}

}  // namespace lockstep::detail
