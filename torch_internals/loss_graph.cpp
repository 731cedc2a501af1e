#include <lockstep/torch_internals/loss_graph.h>

#include <string_view>
#include <typeinfo>
#include <unordered_set>

#include <torch/csrc/autograd/functions/accumulate_grad.h>

namespace lockstep::detail {
namespace {

using torch::autograd::Node;
using torch::autograd::variable_list;

/// LibTorch's derivatives are traceable, except for those of views, which are known by their namespace. A node without
/// outputs is a leaf's.
bool is_built_in(Node& node) {
  return node.is_traceable() || node.num_outputs() == 0 ||
         std::string_view(typeid(node).name()).starts_with("N5torch8autograd9generated");
}

bool runs_user_code(Node& node) {
  return !is_built_in(node) || !node.pre_hooks().empty() || !node.tensor_pre_hooks().empty() ||
         !node.post_hooks().empty();
}

struct Countdown {
  std::function<void()> action;
  size_t remaining = 0;
};

class CountdownHook final : public torch::autograd::FunctionPostHook {
 public:
  explicit CountdownHook(std::weak_ptr<Countdown> countdown) : countdown_(std::move(countdown)) {}

  variable_list operator()(const variable_list& outputs, const variable_list& /*inputs*/) override {
    const auto countdown = std::exchange(countdown_, {}).lock();
    if (countdown && --countdown->remaining == 0) countdown->action();
    return outputs;
  }

  [[nodiscard]] bool is_spent() const { return countdown_.expired(); }

 private:
  std::weak_ptr<Countdown> countdown_;
};

/// A node that outlives its step would otherwise gather one for each.
void remove_spent_hooks(Node& node) {
  for (size_t index = node.post_hooks().size(); index-- > 0;) {
    const torch::autograd::FunctionPostHook* const hook = node.post_hooks()[index].get();
    const auto* const ours = dynamic_cast<const CountdownHook*>(hook);
    if (ours != nullptr && ours->is_spent()) node.del_post_hook(reinterpret_cast<uintptr_t>(hook));
  }
}

}  // namespace

LossGraph::LossGraph(const at::Tensor& loss) {
  if (!loss.defined() || !loss.requires_grad()) return;
  if (loss.is_leaf()) {
    leaves_.push_back(loss);
    return;
  }
  std::unordered_set<const Node*> seen;
  nodes_.push_back(loss.grad_fn().get());
  for (size_t next = 0; next < nodes_.size(); ++next) {
    Node* const node = nodes_[next];
    if (node->num_outputs() == 0) {
      if (const auto* leaf = dynamic_cast<torch::autograd::AccumulateGrad*>(node)) leaves_.push_back(leaf->variable);
    }
    for (const torch::autograd::Edge& edge : node->next_edges()) {
      // Most nodes have one owner, so they cannot be met again and need not be remembered.
      if (edge.function && (edge.function.use_count() == 1 || seen.insert(edge.function.get()).second)) {
        nodes_.push_back(edge.function.get());
      }
    }
  }
}

std::shared_ptr<void> LossGraph::after_user_code(std::function<void()> action) const {
  auto countdown = std::make_shared<Countdown>(Countdown{std::move(action)});
  for (Node* const node : nodes_) {
    remove_spent_hooks(*node);
    if (!runs_user_code(*node)) continue;
    ++countdown->remaining;
    node->add_post_hook(std::make_unique<CountdownHook>(countdown));
  }
  if (countdown->remaining == 0) countdown->action();
  return countdown;
}

}  // namespace lockstep::detail
