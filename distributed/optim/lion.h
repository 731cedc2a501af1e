#pragma once

#include <lockstep/distributed/optim/sharded_optimizer.h>

namespace lockstep {

/// The options, and the UpdateRule, of Lion (Chen et al., "Symbolic Discovery of Optimization Algorithms", 2023). Every
/// element moves by `lr`, so that should be 3 to 10 times smaller than for AdamW.
struct LionOptions {
  double lr = 1e-4;
  double beta1 = 0.9;
  double beta2 = 0.99;
  double weight_decay = 0;

  [[nodiscard]] std::vector<RuleOption> options() {
    return {{"lr", &lr}, {"beta1", &beta1}, {"beta2", &beta2}, {"weight_decay", &weight_decay}};
  }

  [[nodiscard]] static std::vector<std::string> state_names() { return {"exp_avg"}; }

  void check() const {
    check_rule_option("Lion", "lr", lr);
    check_rule_option("Lion", "beta1", beta1, 1);
    check_rule_option("Lion", "beta2", beta2, 1);
    check_rule_option("Lion", "weight_decay", weight_decay);
  }

  void update(const ParameterSlice& slice) const {
    const at::Tensor& mean = slice.state[0];
    const at::Tensor blend = mean.lerp(slice.gradient, 1 - beta1);
    // The sign of NaN is 0, which would freeze the weights of a run that has diverged, and so hide that.
    slice.parameter.mul_(1 - lr * weight_decay).sub_(blend.where(blend.isnan(), blend.sign()), lr);
    mean.lerp_(slice.gradient, 1 - beta2);
  }
};

class Lion final : public ShardedOptimizer<LionOptions> {
 public:
  using ShardedOptimizer::ShardedOptimizer;
};

}  // namespace lockstep
