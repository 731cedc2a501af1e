#include <lockstep/distributed/optim/sharded_optimizer.h>

#include <bit>
#include <set>

#include <lockstep/core/log.h>
#include <lockstep/core/random.h>
#include <lockstep/core/table.h>
#include <lockstep/distributed/optim/shard_plan.h>
#include <lockstep/distributed/step/step.h>
#include <lockstep/torch_internals/thread_state.h>

namespace lockstep::detail {
namespace {

/// Checkpoints hold options and state under these names.
void check_names(const RuleGroup& group) {
  std::set<std::string_view> options;
  for (const RuleOption& option : group.options) {
    if (!options.insert(option.name()).second)
      fail("the update rule lists its option ", quote(option.name()), " twice");
  }
  std::set<std::string_view> state{"group", "step", "master"};
  for (const std::string& name : group.state_names) {
    if (!state.insert(name).second || name.find('.') != std::string::npos) {
      fail("an update rule cannot have state named ", quote(name),
           ". The names must differ from each other and from 'group', 'step' and 'master', and hold no dot");
    }
  }
}

/// `parameter` and `gradient` are this rank's elements, flat.
void apply_rule(const AnyRule& rule, const Slot& slot, Shard& shard, const at::Tensor& parameter,
                const at::Tensor& gradient) {
  ShardState& state = shard.state;
  if (state.master.defined()) state.master = state.current_master(parameter);
  const auto view = [&](const at::Tensor& flat) {
    return rule.needs_whole_parameters() ? slot.shaped(flat) : flat.alias();
  };
  ParameterSlice slice{slot.name, view(state.master.defined() ? state.master : parameter), view(gradient)};
  for (const at::Tensor& tensor : state.tensors) slice.state.push_back(view(tensor));
  slice.step = state.steps + 1;

  const NarrowScope without_collectives("an update rule");
  const NoAutocast full_precision;
  rule.update(slice);
  if (state.master.defined()) parameter.copy_(state.master);
}

}  // namespace

ShardedOptimizerBase::ShardedOptimizerBase(const DataParallelBase& model, std::vector<RuleGroup> groups)
    : step_(model.detail_step()), groups_(std::move(groups)) {
  std::map<size_t, size_t> group_of_slot;
  for (size_t group = 0; group < groups_.size(); ++group) {
    check_names(groups_[group]);
    for (const at::Tensor& parameter : groups_[group].parameters) {
      const auto slot = step_->bindings().slot_of(parameter);
      if (!slot) continue;
      const std::string name = quote(step_->memory().slots[*slot].name);
      const size_t first = group_of_slot.try_emplace(*slot, group).first->second;
      if (first != group) fail(name, " is in both group ", first, " and group ", group, " of the optimizer");
    }
    groups_[group].rule->check();
  }
  if (group_of_slot.empty()) fail("the optimizer was given no trainable parameter");
  shards_ = plan_shards(step_->memory(), groups_, group_of_slot, step_->terms().keeps_rules_uncut);
  for (const Shard& shard : shards_) slots_.push_back(shard.slot);
  step_->claim(slots_);
  if (step_->options().sharding != Sharding::Optimizer) report_memory();
}

void ShardedOptimizerBase::report_memory() const {
  constexpr double kMebibyte = 0x1p20;
  const Buckets& memory = step_->memory();
  ModelMemory whole{.parameters = static_cast<double>(step_->bindings().frozen_bytes())};
  for (const Shard& shard : shards_) {
    const Slot& slot = memory.slots[shard.slot];
    whole.add_trainable(slot.length, slot.own_parameter.element_size(),
                        counts_steps(shard.group) ? std::ssize(groups_[shard.group].state_names) : 0);
  }
  if (step_->world().size() == 1 || whole.total() < kMebibyte) return;
  std::vector<std::string> choices;
  for (const Sharding sharding : {Sharding::Optimizer, Sharding::Gradients, Sharding::Parameters}) {
    choices.push_back(concat(to_string(sharding), ' ',
                             fixed(whole.for_each_of(memory.owners.size(), sharding).total() / kMebibyte, 1),
                             sharding == step_->options().sharding ? " (in use)" : ""));
  }
  log::info("MiB of parameters, gradients and state on each rank, by sharding: ", join(choices));
}

ShardedOptimizerBase::~ShardedOptimizerBase() {
  step_->unclaim(slots_);
}

void ShardedOptimizerBase::zero_grad() {
  step_->clear(slots_);
}

const RuleOption& ShardedOptimizerBase::find(size_t group, std::string_view name) const {
  check_group(*this, group);
  std::vector<std::string_view> known;
  for (const RuleOption& option : groups_[group].options) {
    if (option.name() == name) return option;
    known.emplace_back(option.name());
  }
  fail_on_option(name, known);
}

/// SGD counts only its steps with momentum, since the first of those starts the buffer.
bool ShardedOptimizerBase::counts_steps(size_t group) const {
  const auto fused = groups_[group].rule->fused_step(1);
  return !fused || keeps_state(*fused);
}

/// A fused kernel can skip a step by itself, so that the host need not wait, unless that step would start its state.
bool ShardedOptimizerBase::must_know_of_skip() const {
  return std::ranges::any_of(shards_, [&](const Shard& shard) {
    if (!step_->gradients().has_gradient(shard.slot)) return false;
    return !groups_[shard.group].rule->fused_step(1) || (shard.state.steps == 0 && counts_steps(shard.group));
  });
}

/// Ranks that disagreed on any of this would each update their part in their own way, and nothing else would show it.
uint64_t ShardedOptimizerBase::fingerprint() const {
  uint64_t hash = 0;
  for (const RuleGroup& group : groups_) {
    for (const RuleOption& option : group.options) hash = derive_seed(hash, std::bit_cast<uint64_t>(option.get()));
    hash = derive_seed(hash, group.rule->needs_whole_parameters() ? 1 : 0);
  }
  for (const Shard& shard : shards_) {
    if (step_->gradients().has_gradient(shard.slot)) hash = derive_seed(derive_seed(hash, shard.slot), shard.group);
  }
  return hash;
}

ShardUpdate ShardedOptimizerBase::plan_update() {
  ShardUpdate update{fingerprint()};
  for (Shard& shard : shards_) {
    if (!step_->gradients().has_gradient(shard.slot)) continue;
    const Slot& slot = step_->memory().slots[shard.slot];
    const RuleGroup& group = groups_[shard.group];
    shard.allocate(slot, step_->memory().owners.rank(), counts_steps(shard.group) ? group.state_names.size() : 0);
    if (const auto fused = group.rule->fused_step(shard.state.steps + 1)) {
      update.fused.push_back({shard.slot, shard.group, *fused, &shard.state});
    } else {
      const auto apply = [&group, &slot, &shard](const at::Tensor& parameter, const at::Tensor& gradient) {
        apply_rule(*group.rule, slot, shard, parameter, gradient);
      };
      update.by_rule.push_back({shard.slot, shard.owner, apply});
    }
  }
  return update;
}

void ShardedOptimizerBase::step() {
  step_->prepare_to_read("the optimizer's step()");
  for (const RuleGroup& group : groups_) group.rule->check();
  if (must_know_of_skip()) step_->discard_if_skipped();

  step_->update(slots_, plan_update());
  for (Shard& shard : shards_) {
    if (!step_->gradients().has_gradient(shard.slot)) continue;
    shard.has_master = shard.state.master.defined();
    if (counts_steps(shard.group)) ++shard.state.steps;
  }
}

}  // namespace lockstep::detail
