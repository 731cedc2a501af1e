#include <map>

#include <ATen/ops/_foreach_add.h>
#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/_foreach_norm.h>
#include <ATen/ops/_fused_adam.h>
#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/_fused_sgd.h>
#include <ATen/ops/rsub.h>
#include <ATen/ops/stack.h>

#include <lockstep/distributed/arithmetic/shard_math.h>

namespace lockstep::detail {
namespace {

/// Shards of one type with the same options, for one call of ATen's fused update.
class FusedCall {
 public:
  explicit FusedCall(const FusedStep& step) : step_(step) {}

  /// `gradient` is at least float32.
  void add(const Slot& slot, const at::Tensor& gradient, ShardState& state) {
    if (state.master.defined()) {
      state.master = state.current_master(slot.own_parameter);
      rounded_.push_back(slot.own_parameter);
    }
    parameters_.push_back(state.master.defined() ? state.master : slot.own_parameter);
    gradients_.push_back(gradient);
    if (!keeps_state(step_)) return;
    step_counts_.push_back(state.steps_on_device);
    for (size_t i = 0; i < state.tensors.size(); ++i) moments_.at(i).push_back(state.tensors[i]);
  }

  /// First divides the gradients by `divisor`, in place. Changes nothing if `skips` is 1. Both are float32 numbers on
  /// the device.
  void run(const std::optional<at::Tensor>& divisor, const std::optional<at::Tensor>& skips) const {
    if (const auto* sgd = std::get_if<SgdStep>(&step_)) {
      at::_fused_sgd_(parameters_, gradients_, moments_[0], sgd->weight_decay, sgd->momentum, sgd->lr, sgd->dampening,
                      sgd->nesterov, /*maximize=*/false, sgd->starts_momentum && keeps_state(step_), divisor, skips);
    } else if (const auto& adam = std::get<AdamStep>(step_); adam.decouples_decay) {
      at::_fused_adamw_(parameters_, gradients_, moments_[0], moments_[1], {}, step_counts_, adam.lr, adam.beta1,
                        adam.beta2, adam.weight_decay, adam.eps, /*amsgrad=*/false, /*maximize=*/false, divisor, skips);
    } else {
      at::_fused_adam_(parameters_, gradients_, moments_[0], moments_[1], {}, step_counts_, adam.lr, adam.beta1,
                       adam.beta2, adam.weight_decay, adam.eps, /*amsgrad=*/false, /*maximize=*/false, divisor, skips);
    }
    if (!rounded_.empty()) at::_foreach_copy_(rounded_, parameters_);
  }

 private:
  FusedStep step_;
  std::vector<at::Tensor> parameters_;
  std::vector<at::Tensor> rounded_;  ///< The 16-bit parameters themselves, if `parameters_` are master weights.
  std::vector<at::Tensor> gradients_;
  std::array<std::vector<at::Tensor>, 2> moments_;
  std::vector<at::Tensor> step_counts_;  ///< They stand in for the step's `number`.
};

class AtenMath final : public ShardMath {
 public:
  using ShardMath::ShardMath;

  [[nodiscard]] DeviceScalar scalar_of(const at::Tensor& number) const override {
    if (number.device() != world().device()) return number.item<double>();
    return DeviceScalar::pending(number.detach().to(at::kDouble, /*non_blocking=*/false, /*copy=*/true));
  }

  [[nodiscard]] StepTotals sum_totals(const StepTotals& own, std::vector<double>& counts) const override {
    return own.sum_on_device(world(), counts);
  }

  [[nodiscard]] DeviceScalar sum_of_squares() const override {
    std::map<at::ScalarType, std::vector<at::Tensor>> shards_by_type;  // One kernel serves a list of one type.
    for (const at::Tensor& shard : own_gradients()) shards_by_type[shard.scalar_type()].push_back(shard);
    const at::Tensor total = DeviceScalar(0).tensor(world().device());
    for (const auto& [type, shards] : shards_by_type) {
      total.add_(at::stack(at::_foreach_norm(shards, 2, at::kDouble)).square().sum());
    }
    world().labelled("the gradient's norm").all_reduce(total);
    return DeviceScalar::pending(total);
  }

  /// One list for all buckets keeps a GPU busy. Where gradients have to be copied, a list for each bounds the memory.
  void update(std::span<const FusedShard> shards, StepScale& scale) const override {
    if (shards.empty()) return;
    const at::Tensor applies = on_device(scale.applies());
    count_step(shards, applies);
    const auto skips = scale.applies().is_known() ? std::nullopt : std::optional(at::rsub(applies, 1));

    if (can_divide_in_place(shards)) {
      const auto divisor = scale.divisor().is(1) ? std::nullopt : std::optional(on_device(scale.divisor()));
      for (const auto& [key, call] : calls_for(shards, &Slot::own_gradient)) call.run(divisor, skips);
      scale.note_divided();
      return;
    }
    const DeviceScalar factor = scale.factor();
    std::map<size_t, std::vector<FusedShard>> by_bucket;
    for (const FusedShard& shard : shards) by_bucket[memory().slots[shard.slot].bucket].push_back(shard);
    for (const auto& [index, of_bucket] : by_bucket) {
      const Bucket& bucket = memory().buckets[index];
      const at::Tensor scaled = factor.times(bucket.own_gradients);
      const auto gradient_of = [&](const Slot& slot) {
        return slot.own_part_of(scaled, bucket, memory().owners.rank());
      };
      for (const auto& [key, call] : calls_for(of_bucket, gradient_of)) call.run(std::nullopt, skips);
    }
  }

 private:
  /// By group, and by whether it is the parameter's first step.
  using Calls = std::map<std::pair<size_t, bool>, FusedCall>;

  [[nodiscard]] at::Tensor on_device(const DeviceScalar& scalar) const {
    return scalar.tensor(world().device(), at::kFloat);
  }

  void count_step(std::span<const FusedShard> shards, const at::Tensor& applies) const {
    std::vector<at::Tensor> counters;
    for (const FusedShard& shard : shards) {
      if (!keeps_state(shard.step)) continue;
      at::Tensor& counter = shard.state->steps_on_device;
      if (!counter.defined()) counter = on_device(static_cast<double>(shard.state->steps));
      counters.push_back(counter);
    }
    if (!counters.empty()) at::_foreach_add_(counters, applies);
  }

  /// ATen's kernels divide in float32, and leave the quotients in the buckets. Those must then hold no other gradient.
  [[nodiscard]] bool can_divide_in_place(std::span<const FusedShard> shards) const {
    return shards.size() == gradients().gradient_count() && std::ranges::all_of(shards, [&](const FusedShard& shard) {
             return memory().slots[shard.slot].own_gradient.scalar_type() == at::kFloat;
           });
  }

  [[nodiscard]] Calls calls_for(std::span<const FusedShard> shards,
                                const std::function<at::Tensor(const Slot&)>& gradient_of) const {
    Calls calls;
    for (const FusedShard& shard : shards) {
      const Slot& slot = memory().slots[shard.slot];
      if (slot.own_parameter.numel() == 0) continue;
      FusedCall& call = calls.try_emplace({shard.group, shard.state->steps == 0}, shard.step).first->second;
      call.add(slot, gradient_of(slot), *shard.state);
    }
    return calls;
  }
};

}  // namespace

std::unique_ptr<ShardMath> make_aten_math(const GradientStore& gradients) {
  return std::make_unique<AtenMath>(gradients);
}

}  // namespace lockstep::detail
