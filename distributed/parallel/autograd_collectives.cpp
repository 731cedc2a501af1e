#include <lockstep/distributed/parallel/autograd_collectives.h>

#include <ATen/ops/_assert_async.h>
#include <ATen/ops/view_as_real.h>
#include <c10/core/GradMode.h>

#include <lockstep/core/error.h>
#include <lockstep/torch_internals/gradient_hooks.h>
#include <lockstep/torch_internals/thread_state.h>

namespace lockstep::detail {
namespace {

thread_local const DeviceScalar* missing_weight = nullptr;

}  // namespace

UnweightedBackward::UnweightedBackward(const DeviceScalar* weight) : outer_(std::exchange(missing_weight, weight)) {}

UnweightedBackward::~UnweightedBackward() {
  missing_weight = outer_;
}

at::Tensor sum_gradients(const World& world, const at::Tensor& gradient) {
  const DeviceScalar weight = missing_weight != nullptr ? *missing_weight : 1;
  const UnweightedBackward is_weighted(nullptr);
  at::Tensor sum = weight.times(gradient.detach()).contiguous();
  // On the CPU such a rank skips backward, which the others then report.
  if (!weight.is_known()) {
    at::_assert_async(weight.tensor(sum.device()).gt(0),
                      "a rank without weight takes part in a collective within backward(). Set holds_collectives");
  }
  world.all_reduce(sum.is_complex() ? at::view_as_real(sum) : sum);
  (DeviceScalar(1) / weight).scale(sum);
  return sum;
}

void check_use_with_autograd(const at::Tensor& tensor, Operation operation) {
  if (!tensor.defined()) return;
  const bool is_in_place = operation == Operation::AllReduce || operation == Operation::Reduce;
  // Averaging a leaf where it lies, or comparing a model's replicas, is no part of a loss.
  if (tensor.requires_grad() && c10::GradMode::is_enabled() &&
      !(tensor.is_leaf() && (is_in_place || listener_of(tensor) != nullptr))) {
    fail(Call{.operation = operation}.describe(),
         " was given a tensor that requires a gradient, and none would flow back through it. Use "
         "lockstep::differentiable_all_gather, or detach() the tensor");
  }
  if (missing_weight != nullptr && is_in_backward()) {
    fail(Call{.operation = operation}.describe(),
         " was called within backward(), where the ranks' gradients do not yet count by their weights. Set "
         "DataParallel's holds_collectives");
  }
}

}  // namespace lockstep::detail
