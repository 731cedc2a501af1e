// Saving and loading a ShardedOptimizer, by parameter name, so that any rank count can go on.

#include <ATen/ops/empty.h>

#include <lockstep/core/large_tensor.h>
#include <lockstep/distributed/dispatch.h>
#include <lockstep/distributed/optim/sharded_optimizer.h>
#include <lockstep/distributed/optim/update_kernels.h>
#include <lockstep/distributed/parallel/reducer.h>

namespace lockstep::detail {
namespace {

/// On rank 0, a new tensor of the slot's elements of each rank's `own` part of a bucket. It is on the host, since a GPU
/// may have no room for all the parts.
at::Tensor gather_slot(Collectives& ranks, const Slot& slot, const Partition& of_bucket, const at::Tensor& own) {
  const auto within_slot = [&](int64_t place) { return std::clamp(place, slot.offset, slot.offset + slot.length); };
  std::vector<int64_t> lengths(ranks.size());
  for (int rank = 0; rank < ranks.size(); ++rank) {
    lengths[rank] = within_slot(of_bucket.start(rank + 1)) - within_slot(of_bucket.start(rank));
  }
  const at::Tensor part =
      (slot.owned_length > 0 ? slot.owned_part_of(own, of_bucket.start(ranks.rank())) : own.narrow(0, 0, 0)).cpu();
  at::Tensor whole;
  const at::Tensor like = as_real(slot.gradient);
  if (ranks.rank() == 0) whole = large_tensor(like.sizes(), like.strides(), own.scalar_type());
  ranks.gather(buffer_of(part), buffer_of(whole.defined() ? whole : part), Partition::of_lengths(lengths), 0);
  return whole;
}

}  // namespace

StateDict ShardedOptimizer::options_state() const {
  StateDict state;
  for (size_t group = 0; group < group_count(); ++group) {
    for (const OptionRef& option : options_of(group)) state.set(detail::group_key(group, option.name), option.get());
  }
  return state;
}

StateDict ShardedOptimizer::state_dict() const {
  const Buckets& memory = reducer_->memory();
  const World& world = reducer_->world();
  StateDict state = options_state();
  const auto gather_moments = [&](Collectives& ranks) {
    for (const Member& member : members_) {
      const Slot& slot = memory.slots[member.slot];
      state.set(detail::state_key(slot.name, "group"), member.group);
      for (size_t i = 0; member.steps > 0 && i < moment_names_.size(); ++i) {
        const at::Tensor whole = gather_slot(ranks, slot, memory.buckets[slot.bucket].parts, moments_[slot.bucket][i]);
        if (whole.defined()) state.set(detail::state_key(slot.name, moment_names_[i]), whole);
      }
      if (member.steps == 0 || world.rank() != 0) continue;
      state.set(detail::state_key(slot.name, "step"),
                member.steps_on_device.defined() ? member.steps_on_device.item<int64_t>() : member.steps);
    }
  };
  Dispatch::pass(world, {.operation = Operation::Gather, .root = 0, .label = Label("the optimizer's state")},
                 gather_moments);
  return state;
}

void ShardedOptimizer::load_state_dict(const StateDict& state) {
  const Buckets& memory = reducer_->memory();
  const auto key = [&](const Member& member, const std::string& entry) {
    return detail::state_key(memory.slots[member.slot].name, entry);
  };

  StateDict wanted = options_state();
  for (const Member& member : members_) {
    wanted.set(key(member, "group"), member.group);
    if (!state.contains(key(member, "step"))) continue;
    wanted.set(key(member, "step"), 0);
    const at::Tensor like = as_real(memory.slots[member.slot].gradient);
    for (const std::string& name : moment_names_) {
      wanted.set(key(member, name), at::empty({}, moment_type(like.scalar_type())).expand(like.sizes()));
    }
  }
  check_optimizer_state(wanted, state);

  for (size_t group = 0; group < group_count(); ++group) {
    for (const OptionRef& option : options_of(group)) {
      option.set(state.get<double>(detail::group_key(group, option.name)));
    }
  }
  moments_.assign(moments_.size(), {});
  for (Member& member : members_) {
    member.steps = state.contains(key(member, "step")) ? state.get<int64_t>(key(member, "step")) : 0;
    member.steps_on_device.reset();
    member.parts.clear();
    if (memory.generic && member.steps > 0) {
      member.steps_on_device = Figure(static_cast<double>(member.steps)).tensor(reducer_->world().device(), at::kFloat);
    }
    const Slot& slot = memory.slots[member.slot];
    const int64_t part_start = memory.buckets[slot.bucket].parts.start(reducer_->world().rank());
    for (size_t i = 0; member.steps > 0 && i < moment_names_.size(); ++i) {
      const at::Tensor& own = moments_of(slot.bucket)[i];
      if (slot.owned_length == 0) continue;
      // The saved tensor is in the parameter's logical order, and the part is in that of its memory.
      const at::Tensor flat = at::empty({slot.length}, own.scalar_type());
      const at::Tensor like = as_real(slot.gradient);
      flat.as_strided(like.sizes(), like.strides()).copy_(state.get<at::Tensor>(key(member, moment_names_[i])));
      slot.owned_part_of(own, part_start).copy_(slot.owned_part_of(flat, slot.offset));
    }
  }
}

}  // namespace lockstep::detail
