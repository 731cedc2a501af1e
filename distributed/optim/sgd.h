#pragma once

#include <lockstep/distributed/optim/sharded_optimizer.h>

namespace lockstep {

/// The options, and the UpdateRule, of `torch::optim::SGD`.
struct SGDOptions {
  double lr = 1e-3;
  double momentum = 0;
  double dampening = 0;
  double weight_decay = 0;
  bool nesterov = false;

  [[nodiscard]] std::vector<RuleOption> options();
  [[nodiscard]] static std::vector<std::string> state_names() { return {"momentum_buffer"}; }
  void check() const;
  void update(const ParameterSlice& slice) const;
};

template <>
std::optional<detail::FusedStep> detail::fused_step_of(const SGDOptions& rule, int64_t number);

class SGD final : public ShardedOptimizer<SGDOptions> {
 public:
  using ShardedOptimizer::ShardedOptimizer;
};

}  // namespace lockstep
