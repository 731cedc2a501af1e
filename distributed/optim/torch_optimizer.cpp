#include <lockstep/distributed/optim/torch_optimizer.h>

#include <iomanip>
#include <unordered_set>

#include <torch/optim/optimizer.h>

#include <lockstep/core/trace.h>
#include <lockstep/distributed/agreement.h>
#include <lockstep/distributed/parallel/reducer.h>

namespace lockstep {

TorchOptimizer::TorchOptimizer(DataParallelBase model, torch::optim::Optimizer& optimizer)
    : model_(std::move(model)), optimizer_(&optimizer) {
  std::unordered_set<const c10::TensorImpl*> held;
  for (const auto& group : optimizer.param_groups()) {
    for (const at::Tensor& parameter : group.params()) {
      static_cast<void>(model_.detail_reducer()->slot_of(parameter));  // Any other tensor would get no gradient.
      if (!held.insert(parameter.unsafeGetTensorImpl()).second) {
        detail::fail(
            "the optimizer holds a tied parameter twice, and would update it twice. Build it from the DataParallel's "
            "parameters(), which lists each once");
      }
    }
  }
}

void TorchOptimizer::check_rates_agree() const {
  std::string own;
  for (size_t group = 0; group < group_count(); ++group)
    own += detail::concat(group > 0 ? ", " : "", std::setprecision(17), learning_rate(group));
  if (const auto other = detail::find_dissent(model_.world().labelled("the optimizer's step"), own)) {
    detail::fail("the learning rate is ", other->text, " on rank ", other->rank, ", but ", other->text_of_rank_zero,
                 " on rank 0. Change it on every rank");
  }
}

void TorchOptimizer::step() {
  model_.detail_reducer()->prepare_to_read("the optimizer's step()");
  model_.finish_gradients();  // They are still unreduced if one of Lockstep's optimizers holds these parameters too.
  check_rates_agree();
  model_.detail_reducer()->note_applied();
  const detail::Span span(detail::SpanKind::Compute, "update");
  optimizer_->step();
}

void TorchOptimizer::zero_grad() {
  optimizer_->zero_grad();
}

size_t TorchOptimizer::group_count() const {
  return optimizer_->param_groups().size();
}

}  // namespace lockstep
