// Adam and AdamW, which differ only in their weight decay.

#include <lockstep/distributed/optim/adam.h>

#include <cmath>

namespace lockstep {
namespace {

std::vector<RuleOption> adam_options_of(auto& rule) {
  return {{"lr", &rule.lr},
          {"beta1", &rule.beta1},
          {"beta2", &rule.beta2},
          {"eps", &rule.eps},
          {"weight_decay", &rule.weight_decay}};
}

void check_adam(std::string_view name, const auto& rule) {
  check_rule_option(name, "lr", rule.lr);
  check_rule_option(name, "beta1", rule.beta1, 1);
  check_rule_option(name, "beta2", rule.beta2, 1);
  check_rule_option(name, "eps", rule.eps);
  check_rule_option(name, "weight_decay", rule.weight_decay);
}

void follow_moments(const auto& rule, const ParameterSlice& slice) {
  const at::Tensor& mean = slice.state[0].lerp_(slice.gradient, 1 - rule.beta1);
  const at::Tensor& mean_square = slice.state[1].lerp_(slice.gradient.square(), 1 - rule.beta2);
  const at::Tensor spread = mean_square.div(1 - std::pow(rule.beta2, slice.step)).sqrt_().add_(rule.eps);
  slice.parameter.addcdiv_(mean, spread, -rule.lr / (1 - std::pow(rule.beta1, slice.step)));
}

}  // namespace

std::vector<RuleOption> AdamOptions::options() {
  return adam_options_of(*this);
}

void AdamOptions::check() const {
  check_adam("Adam", *this);
}

void AdamOptions::update(const ParameterSlice& slice) const {
  if (weight_decay != 0) slice.gradient.add_(slice.parameter, weight_decay);
  follow_moments(*this, slice);
}

template <>
std::optional<detail::FusedStep> detail::fused_step_of(const AdamOptions& rule, int64_t number) {
  return AdamStep{rule.lr, rule.beta1, rule.beta2, rule.eps, rule.weight_decay, /*decouples_decay=*/false, number};
}

std::vector<RuleOption> AdamWOptions::options() {
  return adam_options_of(*this);
}

void AdamWOptions::check() const {
  check_adam("AdamW", *this);
}

void AdamWOptions::update(const ParameterSlice& slice) const {
  slice.parameter.mul_(1 - lr * weight_decay);
  follow_moments(*this, slice);
}

template <>
std::optional<detail::FusedStep> detail::fused_step_of(const AdamWOptions& rule, int64_t number) {
  return AdamStep{rule.lr, rule.beta1, rule.beta2, rule.eps, rule.weight_decay, /*decouples_decay=*/true, number};
}

}  // namespace lockstep
