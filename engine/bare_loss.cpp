#include <lockstep/engine/bare_loss.h>

#include <algorithm>

#include <ATen/core/Reduction.h>
#include <torch/csrc/autograd/generated/Functions.h>

#include <lockstep/core/error.h>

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

/// A term with a factor is left alone, since that may be one over the rows, or the term a penalty on the parameters.
void check_terms(const Derivative* loss) {
  using namespace derivatives;
  constexpr size_t kMostTerms = 64;
  std::vector terms{loss};
  for (size_t next = 0; next < std::min(terms.size(), kMostTerms); ++next) {
    const Derivative* term = terms[next];
    if (is_one_of<AddBackward0, SubBackward0, NegBackward0, ToCopyBackward0>(term)) {
      for (const torch::autograd::Edge& input : term->next_edges()) terms.push_back(input.function.get());
    } else if (is_plain_sum(term) || (is_one_of<DivBackward0>(term) && is_plain_sum(first_input_of(term)))) {
      fail("the loss has a term that is ", is_plain_sum(term) ? "a sum" : "a sum divided by a tensor",
           ", and comes without a weight, so it would depend on how a batch is divided among ranks, pieces or ",
           "accumulated batches. Return a mean and what it is the mean of, as WeightedLoss(sum / count, count). To ",
           "count it by rows all the same, give those as its weight");
    }
  }
}

/// Undefined unless the loss is such a mean.
template <class NllLoss>
at::Tensor targets_counted_by(const at::Tensor& loss) {
  const auto* node = dynamic_cast<const NllLoss*>(loss.grad_fn().get());
  if (node == nullptr || node->reduction != at::Reduction::Mean) return {};
  return node->total_weight_.unpack(loss.grad_fn()).detach();
}

}  // namespace

Weight weight_of_bare_loss(const at::Tensor& loss, int64_t rows) {
  if (!loss.defined() || !loss.requires_grad()) return rows;
  check_terms(loss.grad_fn().get());
  for (const at::Tensor& count : {targets_counted_by<derivatives::NllLossBackward0>(loss),
                                  targets_counted_by<derivatives::NllLoss2DBackward0>(loss)}) {
    if (count.defined()) return count;
  }
  return rows;
}

}  // namespace lockstep::detail
