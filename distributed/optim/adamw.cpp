#include <lockstep/distributed/optim/adamw.h>

namespace lockstep {

AdamW::AdamW(const DataParallelBase& model, const AdamWOptions& options)
    : AdamW(model, std::vector{ParameterGroup<AdamWOptions>{model.parameters(), options}}) {}

AdamW::AdamW(const std::vector<ParameterGroup<AdamWOptions>>& groups, const DataParallelBase& model)
    : ShardedOptimizerWith(model, groups, {"exp_avg", "exp_avg_sq"}) {
  for (size_t group = 0; group < groups.size(); ++group) check_options(group);
}

std::vector<detail::OptionRef> AdamW::options_of(size_t group) const {
  AdamWOptions& chosen = editable_options(group);
  return {{"lr", &chosen.lr},
          {"beta1", &chosen.beta1},
          {"beta2", &chosen.beta2},
          {"eps", &chosen.eps},
          {"weight_decay", &chosen.weight_decay}};
}

void AdamW::check_options(size_t group) const {
  for (const detail::OptionRef& option : options_of(group)) detail::check_option("AdamW", option.name, option.get());
  detail::check_option("AdamW", "beta1", options(group).beta1, 1);
  detail::check_option("AdamW", "beta2", options(group).beta2, 1);
}

detail::UpdateStep AdamW::step_of(size_t group, int64_t number) const {
  const AdamWOptions& chosen = options(group);
  return detail::AdamWStep{chosen.lr, chosen.beta1, chosen.beta2, chosen.eps, chosen.weight_decay, number};
}

}  // namespace lockstep
