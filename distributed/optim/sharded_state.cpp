// Saving and loading a ShardedOptimizer, by parameter name, so that any rank count can go on.

#include <ATen/ops/empty.h>

#include <lockstep/distributed/dispatch.h>
#include <lockstep/distributed/optim/sharded_optimizer.h>
#include <lockstep/distributed/optim/update_kernels.h>
#include <lockstep/distributed/parallel/reducer.h>

namespace lockstep::detail {

StateDict ShardedOptimizer::options_state() const {
  StateDict state;
  for (size_t group = 0; group < group_count(); ++group) {
    for (const OptionRef& option : options_of(group))
      state.set(concat("group.", group, '.', option.name), option.get());
  }
  return state;
}

StateDict ShardedOptimizer::state_dict() const {
  const Buckets& memory = reducer_->memory();
  const World& world = reducer_->world();
  // On the host, since a GPU may have no room for all the ranks' parts.
  std::vector<std::vector<at::Tensor>> gathered(moments_.size());
  Dispatch::pass(
      world, {.operation = Operation::Gather, .root = 0, .label = Label("the optimizer's state")},
      [&](Collectives& ranks) {
        for (size_t bucket = 0; bucket < moments_.size(); ++bucket) {
          const Partition& parts = memory.buckets[bucket].parts;
          for (const at::Tensor& own : moments_[bucket]) {
            gathered[bucket].push_back(at::empty({world.rank() == 0 ? parts.total() : 0}, own.scalar_type()));
            ranks.gather(buffer_of(own.cpu()), buffer_of(gathered[bucket].back()), parts, 0);
          }
        }
      });

  StateDict state = options_state();
  for (const Member& member : members_) {
    const Slot& slot = memory.slots[member.slot];
    state.set(concat("state.", slot.name, ".group"), member.group);
    if (member.steps == 0 || world.rank() != 0) continue;
    state.set(concat("state.", slot.name, ".step"),
              member.steps_on_device.defined() ? member.steps_on_device.item<int64_t>() : member.steps);
    for (size_t i = 0; i < moment_names_.size(); ++i) {
      state.set(concat("state.", slot.name, '.', moment_names_[i]), slot.view_of(gathered[slot.bucket][i]));
    }
  }
  return state;
}

void ShardedOptimizer::load_state_dict(const StateDict& state) {
  const Buckets& memory = reducer_->memory();
  const auto key = [&](const Member& member, const std::string& entry) {
    return concat("state.", memory.slots[member.slot].name, '.', entry);
  };

  StateDict wanted = options_state();
  for (const Member& member : members_) {
    wanted.set(key(member, "group"), member.group);
    if (!state.contains(key(member, "step"))) continue;
    wanted.set(key(member, "step"), 0);
    const at::Tensor& parameter = memory.slots[member.slot].parameter;
    for (const std::string& name : moment_names_) {
      wanted.set(key(member, name), at::empty({}, moment_type(parameter.scalar_type())).expand(parameter.sizes()));
    }
  }
  check_optimizer_state(wanted, state);

  for (size_t group = 0; group < group_count(); ++group) {
    for (const OptionRef& option : options_of(group)) {
      option.set(state.get<double>(concat("group.", group, '.', option.name)));
    }
  }
  moments_.assign(moments_.size(), {});
  for (Member& member : members_) {
    member.steps = state.contains(key(member, "step")) ? state.get<int64_t>(key(member, "step")) : 0;
    member.steps_on_device.reset();
    if (memory.generic && member.steps > 0) {
      member.steps_on_device = Figure(static_cast<double>(member.steps)).tensor(reducer_->world().device(), at::kFloat);
    }
    const Slot& slot = memory.slots[member.slot];
    const int64_t part_start = memory.buckets[slot.bucket].parts.start(reducer_->world().rank());
    for (size_t i = 0; member.steps > 0 && i < moment_names_.size(); ++i) {
      const at::Tensor& own = moments_of(slot.bucket)[i];
      if (slot.owned_length == 0) continue;
      // The saved tensor is in the parameter's logical order, and the part is in that of its memory.
      const at::Tensor flat = at::empty({slot.parameter.numel()}, own.scalar_type());
      flat.as_strided(slot.gradient.sizes(), slot.gradient.strides())
          .copy_(state.get<at::Tensor>(key(member, moment_names_[i])));
      slot.owned_part_of(own, part_start).copy_(slot.owned_part_of(flat, slot.offset));
    }
  }
}

}  // namespace lockstep::detail
