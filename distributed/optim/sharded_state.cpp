// Saving and loading a sharded optimizer, by parameter name, so that any rank count can go on.

#include <ATen/ops/empty.h>

#include <lockstep/core/large_tensor.h>
#include <lockstep/distributed/collectives/dispatch.h>
#include <lockstep/distributed/optim/shard_plan.h>
#include <lockstep/distributed/route/host_loops.h>
#include <lockstep/distributed/step/reducer.h>

namespace lockstep::detail {
namespace {

/// On rank 0, a new tensor of every rank's `own` elements, in the parameter's shape. It is on the host, since a GPU may
/// have no room for them all.
at::Tensor gather_state(Collectives& ranks, const Slot& slot, const Shard& shard, const at::Tensor& own) {
  const at::Tensor part = own.cpu();
  const at::Tensor like = as_real(slot.gradient);
  at::Tensor whole;
  if (ranks.rank() == 0) whole = large_tensor(like.sizes(), like.strides(), own.scalar_type());
  ranks.gather(buffer_of(part), buffer_of(whole.defined() ? whole : part), shard.parts, 0);
  return whole;
}

/// The saved tensor is in the parameter's logical order, and `own` is in that of its memory.
void load_own_part(const at::Tensor& own, const at::Tensor& saved, const Slot& slot, const Shard& shard, int rank) {
  if (own.numel() == 0) return;
  const at::Tensor flat = at::empty({slot.length}, own.scalar_type());
  slot.shaped(flat).copy_(saved);
  own.copy_(part_of(flat, shard.parts, rank));
}

}  // namespace

StateDict ShardedOptimizerBase::options_state() const {
  StateDict state;
  for (size_t group = 0; group < groups_.size(); ++group) {
    for (const RuleOption& option : groups_[group].options) state.set(group_key(group, option.name()), option.get());
  }
  return state;
}

StateDict ShardedOptimizerBase::state_dict() const {
  const Buckets& memory = reducer_->memory();
  StateDict state = options_state();
  const auto gather_all = [&](Collectives& ranks) {
    for (const Shard& shard : shards_) {
      const Slot& slot = memory.slots[shard.slot];
      const auto save = [&](std::string_view entry, const at::Tensor& own) {
        const at::Tensor whole = gather_state(ranks, slot, shard, own);
        if (whole.defined()) state.set(state_key(slot.name, entry), whole);
      };
      state.set(state_key(slot.name, "group"), shard.group);
      if (shard.has_master) {
        const at::Tensor parameter = slot.part_of(memory.buckets[slot.bucket].parameters);
        save("master", shard.state.current_master(part_of(parameter, shard.parts, ranks.rank())));
      }
      if (shard.state.steps == 0) continue;
      const std::vector<std::string>& names = groups_[shard.group].state_names;
      for (size_t i = 0; i < names.size(); ++i) save(names[i], shard.state.tensors[i]);
      if (ranks.rank() != 0) continue;
      const at::Tensor& on_device = shard.state.steps_on_device;
      state.set(state_key(slot.name, "step"), on_device.defined() ? on_device.item<int64_t>() : shard.state.steps);
    }
  };
  Dispatch::checked_call(reducer_->world(),
                         {.operation = Operation::Gather, .root = 0, .label = Label("the optimizer's state")},
                         gather_all);
  return state;
}

void ShardedOptimizerBase::load_state_dict(const StateDict& state) {
  const Buckets& memory = reducer_->memory();
  const auto key = [&](const Shard& shard, std::string_view entry) {
    return state_key(memory.slots[shard.slot].name, entry);
  };

  StateDict wanted = options_state();
  for (const Shard& shard : shards_) {
    const at::Tensor like = as_real(memory.slots[shard.slot].gradient);
    const at::Tensor shape = at::empty({}, moment_type(like.scalar_type())).expand(like.sizes());
    wanted.set(key(shard, "group"), shard.group);
    if (state.contains(key(shard, "master"))) wanted.set(key(shard, "master"), shape);
    if (!state.contains(key(shard, "step"))) continue;
    wanted.set(key(shard, "step"), 0);
    for (const std::string& name : groups_[shard.group].state_names) wanted.set(key(shard, name), shape);
  }
  check_optimizer_state(wanted, state);

  for (size_t group = 0; group < groups_.size(); ++group) {
    for (const RuleOption& option : groups_[group].options)
      option.set(state.get<double>(group_key(group, option.name())));
  }
  const int rank = reducer_->world().rank();
  for (Shard& shard : shards_) {
    const Slot& slot = memory.slots[shard.slot];
    const std::vector<std::string>& names = groups_[shard.group].state_names;
    const auto load = [&](std::string_view entry, const at::Tensor& own) {
      load_own_part(own, state.get<at::Tensor>(key(shard, entry)), slot, shard, rank);
    };
    shard.state = {.steps = state.contains(key(shard, "step")) ? state.get<int64_t>(key(shard, "step")) : 0};
    shard.allocate(slot, rank, shard.state.steps > 0 ? names.size() : 0);
    for (size_t i = 0; i < shard.state.tensors.size(); ++i) load(names[i], shard.state.tensors[i]);
    shard.has_master = shard.state.master.defined() && state.contains(key(shard, "master"));
    if (shard.has_master) load("master", shard.state.master);
  }
}

}  // namespace lockstep::detail
