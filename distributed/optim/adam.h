#pragma once

#include <lockstep/distributed/optim/sharded_optimizer.h>

namespace lockstep {

/// The options, and the UpdateRule, of `torch::optim::Adam`, whose weight decay is added to the gradient.
struct AdamOptions {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0;

  [[nodiscard]] std::vector<RuleOption> options();
  [[nodiscard]] static std::vector<std::string> state_names() { return {"exp_avg", "exp_avg_sq"}; }
  void check() const;
  void update(const ParameterSlice& slice) const;
};

template <>
std::optional<detail::FusedStep> detail::fused_step_of(const AdamOptions& rule, int64_t number);

class Adam final : public ShardedOptimizer<AdamOptions> {
 public:
  using ShardedOptimizer::ShardedOptimizer;
};

/// The options, and the UpdateRule, of `torch::optim::AdamW`.
struct AdamWOptions {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 1e-2;

  [[nodiscard]] std::vector<RuleOption> options();
  [[nodiscard]] static std::vector<std::string> state_names() { return {"exp_avg", "exp_avg_sq"}; }
  void check() const;
  void update(const ParameterSlice& slice) const;
};

template <>
std::optional<detail::FusedStep> detail::fused_step_of(const AdamWOptions& rule, int64_t number);

class AdamW final : public ShardedOptimizer<AdamWOptions> {
 public:
  using ShardedOptimizer::ShardedOptimizer;
};

}  // namespace lockstep
