#include <lockstep/distributed/parallel/stray_leaves.h>

#include <bit>
#include <unordered_set>

#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <lockstep/core/log.h>
#include <lockstep/core/tensor_text.h>
#include <lockstep/distributed/parallel/gradient_reads.h>

namespace lockstep::detail {
namespace {

at::Tensor find_stray_leaf(const at::Tensor& loss) {
  std::vector<torch::autograd::Node*> waiting{loss.grad_fn().get()};
  std::unordered_set<const torch::autograd::Node*> seen{nullptr};
  while (!waiting.empty()) {
    torch::autograd::Node* const node = waiting.back();
    waiting.pop_back();
    if (!seen.insert(node).second) continue;
    const auto* const leaf = dynamic_cast<torch::autograd::AccumulateGrad*>(node);
    if (leaf != nullptr && dynamic_cast<GradientSupplier*>(node->tensor_post_acc_grad_hooks().get()) == nullptr) {
      return leaf->variable;
    }
    for (const torch::autograd::Edge& edge : node->next_edges()) waiting.push_back(edge.function.get());
  }
  return {};
}

}  // namespace

void StrayLeafCheck::look_at(const at::Tensor& loss) {
  if (has_warned_ || !std::has_single_bit(++losses_)) return;
  const at::Tensor stray = find_stray_leaf(loss);
  if (!stray.defined()) return;
  has_warned_ = true;
  log::warning("the loss depends on a tensor outside the model, of ", describe(stray),
               ", which requires a gradient and gets none from backward(). If it is to be trained, register it as a "
               "parameter of the model");
}

}  // namespace lockstep::detail
