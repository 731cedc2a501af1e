#include <lockstep/distributed/parallel/batch_norm.h>

#include <ATen/ops/batch_norm.h>
#include <torch/csrc/autograd/custom_function.h>

#include <lockstep/core/tensor_text.h>
#include <lockstep/core/widen.h>
#include <lockstep/distributed/collectives/dispatch.h>
#include <lockstep/distributed/parallel/autograd_collectives.h>
#include <lockstep/kernels/batch_norm_passes.h>

namespace lockstep::detail {
namespace {

namespace autograd = torch::autograd;

/// Each channel's mean and biased variance over the `count` values of all ranks, in at least float32.
struct Statistics : torch::CustomClassHolder {
  World world;
  at::Tensor mean;
  at::Tensor variance;
  double count;

  Statistics(const World& ranks, const at::Tensor& input);
};

/// The ranks exchange means and variances, since sums of squares would cancel for values far from 0.
Statistics::Statistics(const World& ranks, const at::Tensor& input) : world(ranks.labelled("SyncBatchNorm")), count(0) {
  const int64_t channels = input.size(1);
  const int64_t own_count = input.numel() / channels;
  const at::Tensor values = at_least_float32(input.detach());
  const at::Tensor all = values.new_zeros({world.size(), 3, channels}, at::kDouble);
  if (own_count > 0) {
    const at::Tensor own = all[world.rank()];
    own[0].fill_(own_count);
    own.slice(0, 1).copy_(channel_moments(values));
  }

  const auto gather = [&](Group& group, const Call& call) {
    struct Count {
      int64_t values;
      void take_in(const Count& higher) { values += higher.values; }
    } total{own_count};
    group.checked_tensor_call(call, merging(total), [&](TensorCollectives& collectives) {
      count = static_cast<double>(total.values);
      collectives.all_gather(all, Partition::even(all.numel(), group.size()));
    });
  };
  Dispatch::run(world, Plan{Call{.operation = Operation::AllGather}.on(at::kDouble, std::array{int64_t{3}, channels}),
                            gather, input.device()});
  if (count == 1) {
    fail(
        "SyncBatchNorm needs more than one value for each channel over all ranks. Leave out a last batch of one "
        "sample");
  }

  const at::Tensor shares = all.select(1, 0).div(std::max(count, 1.0));
  const at::Tensor means = all.select(1, 1);
  const at::Tensor exact_mean = shares.mul(means).sum(0);
  mean = exact_mean.to(values.scalar_type());
  variance = shares.mul(all.select(1, 2).add(means.sub(exact_mean).square())).sum(0).to(values.scalar_type());
}

void update_running(const BatchNormState& state, const Statistics& statistics, std::optional<double> momentum) {
  const c10::NoGradGuard no_grad;
  if (state.batches.defined()) state.batches.add_(1);
  const auto blend = [&](const at::Tensor& running, const at::Tensor& latest) {
    const at::Tensor step = latest.sub(running);
    running.add_(momentum ? step.mul(*momentum) : step.div(state.batches));
  };
  blend(state.running_mean, statistics.mean);
  blend(state.running_variance, statistics.variance.mul(statistics.count / (statistics.count - 1)));
}

at::Tensor normalise(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias, const at::Tensor& mean,
                     const at::Tensor& variance, double eps) {
  return at::batch_norm(input, weight, bias, mean, variance, /*training=*/false, /*momentum=*/0, eps,
                        /*cudnn_enabled=*/true);
}

class Normalise : public autograd::Function<Normalise> {
 public:
  static at::Tensor forward(autograd::AutogradContext* context, const at::Tensor& input, const at::Tensor& weight,
                            const at::Tensor& bias, const c10::intrusive_ptr<Statistics>& statistics, double eps) {
    context->save_for_backward({input, weight});
    context->saved_data["statistics"] = c10::IValue::make_capsule(statistics);
    context->saved_data["eps"] = eps;
    if (input.numel() == 0) return input.clone();
    return normalise(input, weight, bias, statistics->mean, statistics->variance, eps);
  }

  /// The gradients of the weight and the bias stay this rank's own, for DataParallel to add up.
  static autograd::variable_list backward(autograd::AutogradContext* context, autograd::variable_list upstream) {
    if (c10::GradMode::is_enabled()) fail("SyncBatchNorm has no second derivative");
    const autograd::variable_list saved = context->get_saved_variables();
    const at::Tensor input = at_least_float32(saved[0]);
    const at::Tensor gradient = at_least_float32(upstream[0]);
    const auto& statistics = static_cast<const Statistics&>(*context->saved_data["statistics"].toCapsule());
    const at::Tensor variance = statistics.variance.add(context->saved_data["eps"].toDouble());
    const at::Tensor deviation = variance.sqrt();
    const at::Tensor sums = channel_gradient_sums(gradient, input, statistics.mean);

    at::Tensor input_gradient;
    if (context->needs_input_grad(0)) {
      const at::Tensor means = sum_gradients(statistics.world.labelled("SyncBatchNorm's backward"),
                                             sums.div(std::max(statistics.count, 1.0)));
      input_gradient = batch_norm_input_gradient(gradient, input, statistics.mean, /*slope=*/means[1].div(variance),
                                                 /*offset=*/means[0], /*scale=*/saved[1].div(deviation));
    }
    return {input_gradient, sums[1].div(deviation), sums[0].clone(), {}, {}};
  }
};

}  // namespace

void check_batch_norm_input(const at::Tensor& input, size_t dimensions, int64_t channels) {
  const bool has_axes = std::cmp_equal(input.dim(), dimensions + 2) || (dimensions == 1 && input.dim() == 2);
  if (!has_axes || input.size(1) != channels || !input.is_floating_point()) {
    constexpr std::array kRest{"] or [N, C, L]", ", H, W]", ", D, H, W]"};
    fail("SyncBatchNorm", dimensions, "d needs floating-point input [N, C", kRest.at(dimensions - 1),
         " with C = ", channels, ", but got ", describe(input));
  }
}

at::Tensor sync_batch_norm(const World& world, const at::Tensor& input, const BatchNormState& state, bool training,
                           std::optional<double> momentum, double eps) {
  const bool tracks = state.running_mean.defined();
  if (tracks && !training) {
    return normalise(input, state.weight, state.bias, state.running_mean, state.running_variance, eps);
  }
  const auto statistics = c10::make_intrusive<Statistics>(world, input);
  if (tracks && statistics->count > 0) update_running(state, *statistics, momentum);
  const at::Tensor& like = statistics->mean;
  return Normalise::apply(
      input, state.weight.defined() ? state.weight.to(like.scalar_type()) : like.new_ones(like.sizes()),
      state.bias.defined() ? state.bias.to(like.scalar_type()) : like.new_zeros(like.sizes()), statistics, eps);
}

}  // namespace lockstep::detail
