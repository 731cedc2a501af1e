#include <lockstep/distributed/optim/sgd.h>

namespace lockstep {

SGD::SGD(const DataParallelBase& model, const SGDOptions& options)
    : SGD(model, std::vector{ParameterGroup<SGDOptions>{model.parameters(), options}}) {}

SGD::SGD(const std::vector<ParameterGroup<SGDOptions>>& groups, const DataParallelBase& model)
    : ShardedOptimizerWith(model, groups, {"momentum_buffer"}) {
  for (size_t group = 0; group < groups.size(); ++group) check_options(group);
}

std::vector<detail::OptionRef> SGD::options_of(size_t group) const {
  SGDOptions& chosen = editable_options(group);
  return {{"lr", &chosen.lr},
          {"momentum", &chosen.momentum},
          {"dampening", &chosen.dampening},
          {"weight_decay", &chosen.weight_decay},
          {.name = "nesterov", .flag = &chosen.nesterov}};
}

void SGD::check_options(size_t group) const {
  for (const detail::OptionRef& option : options_of(group)) detail::check_option("SGD", option.name, option.get());
  if (options(group).nesterov && (options(group).momentum == 0 || options(group).dampening != 0)) {
    detail::fail("SGD's nesterov needs a momentum above 0 and no dampening");
  }
}

detail::UpdateStep SGD::step_of(size_t group, int64_t number) const {
  const SGDOptions& chosen = options(group);
  return detail::SgdStep{chosen.lr,           chosen.momentum, chosen.dampening,
                         chosen.weight_decay, chosen.nesterov, number == 1};
}

}  // namespace lockstep
