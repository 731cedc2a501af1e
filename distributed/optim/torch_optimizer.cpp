#include <lockstep/distributed/optim/torch_optimizer.h>

#include <algorithm>
#include <unordered_set>

#include <torch/optim/lbfgs.h>

#include <lockstep/core/trace.h>
#include <lockstep/distributed/collectives/agreement.h>
#include <lockstep/distributed/step/step.h>

namespace lockstep {

TorchOptimizer::TorchOptimizer(DataParallelBase model, torch::optim::Optimizer& optimizer)
    : model_(std::move(model)), optimizer_(&optimizer) {
  if (const std::string& refusal = model_.detail_step()->terms().refusal_of_torch_optim; !refusal.empty())
    detail::fail(refusal);
  check_parameters();
}

void TorchOptimizer::check_parameters() {
  std::unordered_set<detail::TensorId> held;
  for (const auto& group : optimizer_->param_groups()) {
    for (const at::Tensor& parameter : group.params()) {
      static_cast<void>(
          model_.detail_step()->bindings().slot_of(parameter));  // Any other tensor would get no gradient.
      if (!held.insert(detail::id_of(parameter)).second) {
        detail::fail(
            "the optimizer holds a tied parameter twice, and would update it twice. Build it from the DataParallel's "
            "parameters(), which lists each once");
      }
    }
  }
  checked_groups_ = group_count();
}

void TorchOptimizer::check_options_agree() const {
  const auto other = detail::find_dissent(model_.world().labelled("the optimizer's step"), describe_options());
  if (!other) return;
  const std::vector<std::string> theirs = detail::split(other->text, '\n');
  const std::vector<std::string> firsts = detail::split(other->text_of_rank_zero, '\n');
  const auto [their, first] = std::ranges::mismatch(theirs, firsts);
  detail::fail("the optimizer has ", their == theirs.end() ? "no such option" : *their, " on rank ", other->rank,
               ", but ", first == firsts.end() ? "no such option" : *first,
               " on rank 0. Change its options, the learning rate included, on every rank");
}

bool TorchOptimizer::evaluates_repeatedly() const {
  return dynamic_cast<torch::optim::LBFGS*>(optimizer_) != nullptr;
}

void TorchOptimizer::step() {
  if (evaluates_repeatedly())
    detail::fail("LBFGS evaluates the loss several times. Give step() a function that does so");
  step({});
}

void TorchOptimizer::step(const std::function<void()>& evaluate_again) {
  if (checked_groups_ != group_count()) check_parameters();
  detail::Step& step = *model_.detail_step();
  step.take_whole_gradients();
  check_options_agree();
  if (!evaluates_repeatedly()) {
    const detail::Span span(detail::SpanKind::Compute, "update");
    return step.update_replica([&] { optimizer_->step(); });
  }
  bool is_first = true;
  optimizer_->step([&] {
    if (!std::exchange(is_first, false)) {
      model_.zero_grad();
      evaluate_again();
      step.take_whole_gradients();
    }
    return model_.loss();
  });
}

void TorchOptimizer::zero_grad() {
  model_.detail_step()->clear({});
  optimizer_->zero_grad();
}

size_t TorchOptimizer::group_count() const {
  return optimizer_->param_groups().size();
}

}  // namespace lockstep
