#include <lockstep/distributed/optim/sgd.h>

namespace lockstep {

std::vector<RuleOption> SGDOptions::options() {
  return {{"lr", &lr},
          {"momentum", &momentum},
          {"dampening", &dampening},
          {"weight_decay", &weight_decay},
          {"nesterov", &nesterov}};
}

void SGDOptions::check() const {
  check_rule_option("SGD", "lr", lr);
  check_rule_option("SGD", "momentum", momentum);
  check_rule_option("SGD", "dampening", dampening);
  check_rule_option("SGD", "weight_decay", weight_decay);
  if (nesterov && (momentum == 0 || dampening != 0)) {
    detail::fail("SGD's nesterov needs a momentum above 0 and no dampening");
  }
}

void SGDOptions::update(const ParameterSlice& slice) const {
  if (weight_decay != 0) slice.gradient.add_(slice.parameter, weight_decay);
  if (momentum != 0) {
    const at::Tensor& velocity = slice.state[0].mul_(momentum).add_(slice.gradient, slice.step > 1 ? 1 - dampening : 1);
    nesterov ? slice.gradient.add_(velocity, momentum) : slice.gradient.copy_(velocity);
  }
  slice.parameter.sub_(slice.gradient, lr);
}

template <>
std::optional<detail::FusedStep> detail::fused_step_of(const SGDOptions& rule, int64_t number) {
  return SgdStep{rule.lr, rule.momentum, rule.dampening, rule.weight_decay, rule.nesterov, number == 1};
}

}  // namespace lockstep
