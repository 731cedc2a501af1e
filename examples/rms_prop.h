#pragma once

#include <lockstep/distributed/optim/sharded_optimizer.h>

struct RmsProp {
  double lr = 1e-2;
  double alpha = 0.99;
  double eps = 1e-8;

  std::vector<lockstep::RuleOption> options() { return {{"lr", &lr}, {"alpha", &alpha}, {"eps", &eps}}; }
  static std::vector<std::string> state_names() { return {"square_avg"}; }
  void check() const { lockstep::check_rule_option("RmsProp", "alpha", alpha, 1); }

  void update(const lockstep::ParameterSlice& slice) const {
    const at::Tensor& square_avg = slice.state[0];
    square_avg.lerp_(slice.gradient.square(), 1 - alpha);
    slice.parameter.addcdiv_(slice.gradient, square_avg.sqrt().add_(eps), -lr);
  }
};
