#include <lockstep/torch_internals/loss_terms.h>

#include <algorithm>

#include <ATen/core/Reduction.h>
#include <torch/csrc/autograd/generated/Functions.h>

namespace lockstep::detail {
namespace {

namespace derivatives = torch::autograd::generated;
using Derivative = torch::autograd::Node;

template <class... Kinds>
bool is_one_of(const Derivative* node) {
  return (... || (dynamic_cast<const Kinds*>(node) != nullptr));
}

template <class... Losses>
bool is_summed(const Derivative* node) {
  return (... || (is_one_of<Losses>(node) && static_cast<const Losses*>(node)->reduction == at::Reduction::Sum));
}

const Derivative* first_input_of(const Derivative* node) {
  return node->next_edge(0).function.get();
}

/// Of what has not been divided before.
bool is_plain_sum(const Derivative* node) {
  using namespace derivatives;
  if (is_one_of<SumBackward0>(node)) return !is_one_of<DivBackward0, DivBackward1, MeanBackward1>(first_input_of(node));
  return is_summed<NllLossBackward0, NllLoss2DBackward0, MseLossBackward0, SmoothL1LossBackward0, HuberLossBackward0,
                   BinaryCrossEntropyBackward0, BinaryCrossEntropyWithLogitsBackward0>(node);
}

template <class NllLoss>
at::Tensor divisor_of(const at::Tensor& loss) {
  const auto* node = dynamic_cast<const NllLoss*>(loss.grad_fn().get());
  if (node == nullptr || node->reduction != at::Reduction::Mean) return {};
  return node->total_weight_.unpack(loss.grad_fn()).detach();
}

}  // namespace

SummedTerm find_summed_term(const at::Tensor& loss) {
  using namespace derivatives;
  constexpr size_t kMostTerms = 64;
  std::vector<const Derivative*> terms{loss.grad_fn().get()};
  for (size_t next = 0; next < std::min(terms.size(), kMostTerms); ++next) {
    const Derivative* term = terms[next];
    if (is_plain_sum(term)) return SummedTerm::Sum;
    if (is_one_of<DivBackward0>(term) && is_plain_sum(first_input_of(term))) return SummedTerm::SumOverTensor;
    if (!is_one_of<AddBackward0, SubBackward0, NegBackward0, ToCopyBackward0>(term)) continue;
    for (const torch::autograd::Edge& input : term->next_edges()) terms.push_back(input.function.get());
  }
  return SummedTerm::None;
}

at::Tensor targets_counted_by(const at::Tensor& loss) {
  const at::Tensor count = divisor_of<derivatives::NllLossBackward0>(loss);
  return count.defined() ? count : divisor_of<derivatives::NllLoss2DBackward0>(loss);
}

}  // namespace lockstep::detail
