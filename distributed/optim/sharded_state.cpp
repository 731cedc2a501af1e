// Saving and loading a sharded optimizer, by parameter name, so that any rank count can go on.

#include <ATen/ops/empty.h>
#include <c10/util/ScopeExit.h>

#include <lockstep/core/large_tensor.h>
#include <lockstep/distributed/arithmetic/host_loops.h>
#include <lockstep/distributed/collectives/dispatch.h>
#include <lockstep/distributed/optim/shard_plan.h>
#include <lockstep/distributed/step/step.h>
#include <lockstep/torch_internals/deferred_tensor.h>

namespace lockstep::detail {
namespace {

TensorLayout layout_of_state(const Slot& slot) {
  const at::Tensor like = as_real(slot.gradient);
  return {moment_type(like.scalar_type()), like.sizes().vec(), like.strides().vec()};
}

/// The elements of the parameter that this rank updates, flat.
at::Tensor updated_part(const Slot& slot, const Shard& shard, int rank) {
  if (!shard.owner) return slot.own_parameter;
  return shard.owner == rank ? with_memory(flat_view(as_real(slot.parameter.detach())))
                             : slot.own_parameter.new_empty({0});
}

}  // namespace

StateDict ShardedOptimizerBase::options_state() const {
  StateDict state;
  for (size_t group = 0; group < groups_.size(); ++group) {
    for (const RuleOption& option : groups_[group].options) state.set(group_key(group, option.name()), option.get());
  }
  return state;
}

/// Through the virtual function, since a subclass may save more.
std::function<StateDict()> ShardedOptimizerBase::detail_sharded_saver() const {
  return [this] {
    gives_shares_ = true;
    const auto reset = c10::make_scope_exit([this] { gives_shares_ = false; });
    return state_dict();
  };
}

StateDict ShardedOptimizerBase::own_shares() const {
  const Buckets& memory = step_->memory();
  const int rank = memory.owners.rank();
  StateDict state = options_state();
  for (const Shard& shard : shards_) {
    const Slot& slot = memory.slots[shard.slot];
    const auto save = [&](std::string_view entry, const at::Tensor& own) {
      const Share share{shard.parts.start(rank), own, memory.owners.are_repeats()};
      state.set(state_key(slot.name, entry),
                step_->world().size() == 1 ? slot.shaped(own) : share_only(layout_of_state(slot), share));
    };
    state.set(state_key(slot.name, "group"), shard.group);
    if (shard.has_master) save("master", shard.state.current_master(updated_part(slot, shard, rank)));
    if (shard.state.steps == 0) continue;
    const std::vector<std::string>& names = groups_[shard.group].state_names;
    for (size_t i = 0; i < names.size(); ++i) save(names[i], shard.state.tensors[i]);
    const at::Tensor& on_device = shard.state.steps_on_device;
    state.set(state_key(slot.name, "step"), on_device.defined() ? on_device.item<int64_t>() : shard.state.steps);
  }
  return state;
}

/// The whole tensors are new, and on the host, since a GPU may have no room for them all.
StateDict ShardedOptimizerBase::state_dict() const {
  if (gives_shares_) return own_shares();
  const Buckets& memory = step_->memory();
  const bool is_first = step_->world().rank() == 0;
  Safetensors state = own_shares().contents();
  const auto gather_all = [&](TensorCollectives& owners) {
    for (const Shard& shard : shards_) {
      const Slot& slot = memory.slots[shard.slot];
      std::vector<std::string> entries = groups_[shard.group].state_names;
      entries.emplace_back("master");
      for (const std::string& entry : entries) {
        auto found = state.tensors.extract(state_key(slot.name, entry));
        if (!found || memory.owners.are_repeats()) continue;
        const std::optional<Share> share = share_of(found.mapped());
        const at::Tensor own = (share ? share->values : flat_view(found.mapped())).cpu();
        const at::Tensor whole = large_tensor({is_first ? slot.length : 0}, {1}, own.scalar_type());
        owners.gather(own, whole, shard.parts, 0);
        if (is_first) state.tensors[found.key()] = slot.shaped(whole);
      }
      if (!is_first) state.tensors.erase(state_key(slot.name, "step"));
    }
  };
  const auto work = [&](Group& group, const Call& call) {
    group.checked_call(call, {}, [&](Collectives& /*all*/) { gather_all(memory.owners.collectives(group, call)); });
  };
  Dispatch::run(step_->world(),
                Plan{Call{.operation = Operation::Gather, .root = 0, .label = Label("the optimizer's state")}, work});
  return StateDict(std::move(state));
}

void ShardedOptimizerBase::load_state_dict(const StateDict& state) {
  const Buckets& memory = step_->memory();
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
  const int rank = memory.owners.rank();
  for (Shard& shard : shards_) {
    const Slot& slot = memory.slots[shard.slot];
    const std::vector<std::string>& names = groups_[shard.group].state_names;
    const auto load = [&](std::string_view entry, const at::Tensor& own) {
      fill_share({shard.parts.start(rank), own}, layout_of_state(slot), state.get<at::Tensor>(key(shard, entry)));
    };
    shard.state = {.steps = state.contains(key(shard, "step")) ? state.get<int64_t>(key(shard, "step")) : 0};
    shard.allocate(slot, rank, shard.state.steps > 0 ? names.size() : 0);
    for (size_t i = 0; i < shard.state.tensors.size(); ++i) load(names[i], shard.state.tensors[i]);
    shard.has_master = shard.state.master.defined() && state.contains(key(shard, "master"));
    if (shard.has_master) load("master", shard.state.master);
  }
}

}  // namespace lockstep::detail
