#include <lockstep/distributed/optim/sharded_optimizer.h>

#include <bit>
#include <cmath>
#include <set>

#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <lockstep/core/random.h>
#include <lockstep/distributed/dispatch.h>
#include <lockstep/distributed/optim/update_kernels.h>
#include <lockstep/distributed/parallel/reducer.h>

namespace lockstep::detail {

void check_option(const char* optimizer, const char* name, double value, double limit) {
  if (!(value >= 0 && value < limit)) {
    fail(optimizer, "'s ", name, " must be at least 0",
         std::isfinite(limit) ? concat(" and below ", limit) : " and finite", ", not ", value);
  }
}

ShardedOptimizer::ShardedOptimizer(const DataParallelBase& model, const std::vector<std::vector<at::Tensor>>& groups,
                                   std::vector<std::string> moment_names)
    : reducer_(model.detail_reducer()),
      moment_names_(std::move(moment_names)),
      moments_(reducer_->memory().buckets.size()) {
  std::map<size_t, size_t> group_of_slot;
  for (size_t group = 0; group < groups.size(); ++group) {
    for (const at::Tensor& parameter : groups[group]) {
      const auto slot = reducer_->slot_of(parameter);
      if (!slot) continue;
      const std::string name = quote(reducer_->memory().slots[*slot].name);
      if (reducer_->is_claimed(*slot)) fail(name, " already belongs to another of Lockstep's optimizers");
      const size_t first = group_of_slot.try_emplace(*slot, group).first->second;
      if (first != group) fail(name, " is in both group ", first, " and group ", group, " of the optimizer");
    }
  }
  if (group_of_slot.empty()) fail("the optimizer was given no trainable parameter");
  for (const auto& [slot, group] : group_of_slot) {
    members_.push_back({slot, group});
    reducer_->set_claimed(slot, true);
  }
}

ShardedOptimizer::~ShardedOptimizer() {
  for (const Member& member : members_) reducer_->set_claimed(member.slot, false);
}

void ShardedOptimizer::zero_grad() {
  for (const Member& member : members_) reducer_->discard(member.slot);
}

OptionRef ShardedOptimizer::find(size_t group, std::string_view name) const {
  check_group(*this, group);
  std::vector<std::string_view> known;
  for (const OptionRef& option : options_of(group)) {
    if (option.name == name) return option;
    known.emplace_back(option.name);
  }
  fail_on_option(name, known);
}

const std::vector<at::Tensor>& ShardedOptimizer::moments_of(size_t bucket) {
  const Bucket& source = reducer_->memory().buckets[bucket];
  while (moments_[bucket].size() < moment_names_.size()) {
    moments_[bucket].push_back(
        at::zeros({source.parts.length(reducer_->world().rank())}, moment_type(source.parameters.scalar_type())));
  }
  return moments_[bucket];
}

/// Ranks that disagreed on any of this would each update their part in their own way, and nothing else would show it.
uint64_t ShardedOptimizer::fingerprint() const {
  auto hash = static_cast<uint64_t>(reducer_->stage());
  for (size_t group = 0; group < group_count(); ++group) {
    for (const OptionRef& option : options_of(group)) hash = derive_seed(hash, std::bit_cast<uint64_t>(option.get()));
  }
  for (const Member& member : members_) {
    if (reducer_->has_gradient(member.slot)) hash = derive_seed(derive_seed(hash, member.slot), member.group);
  }
  return hash;
}

void ShardedOptimizer::step() {
  reducer_->prepare_to_read("the optimizer's step()");
  for (size_t group = 0; group < group_count(); ++group) check_options(group);
  const Buckets& memory = reducer_->memory();
  std::set<size_t> changed_buckets;
  for (const Member& member : members_) {
    if (reducer_->has_gradient(member.slot)) changed_buckets.insert(memory.slots[member.slot].bucket);
  }

  reducer_->note_applied();
  uint64_t own_fingerprint = fingerprint();
  std::vector<int> dissenters;
  const auto work = [&](Group& group, const Call& call) {
    // Past the gate every rank is here, so its gradients are complete and nothing reads its parameters.
    group.pass(call, Buffer::of_bytes(&own_fingerprint, sizeof(own_fingerprint)), [&](Collectives& ranks) {
      for (int rank = 1; rank < group.size(); ++rank) {
        if (group.attached_value<uint64_t>(rank) != group.attached_value<uint64_t>(0)) dissenters.push_back(rank);
      }
      if (!dissenters.empty()) return;
      update_own_parts();
      if (memory.shared) {
        ranks.barrier();
        return;
      }
      for (const size_t bucket : changed_buckets)
        ranks.all_gather(buffer_of(memory.buckets[bucket].parameters), memory.buckets[bucket].parts);
    });
  };
  Dispatch::run(reducer_->world(),
                Plan{Call{.operation = Operation::Update, .label = Label("the optimizer's step")}, work});
  if (!dissenters.empty()) {
    fail("the optimizer's options, groups or cleared gradients on ", name_ranks(dissenters),
         " differ from those on rank 0. Change them, the learning rate included, on every rank");
  }
}

void ShardedOptimizer::update_own_parts() {
  const Buckets& memory = reducer_->memory();
  const int rank = reducer_->world().rank();
  const bool unreduced = reducer_->stage() == Reducer::Stage::Local;
  for (Member& member : members_) {
    if (!reducer_->has_gradient(member.slot)) continue;
    const Slot& slot = memory.slots[member.slot];
    const Bucket& bucket = memory.buckets[slot.bucket];
    slot.parameter.unsafeGetTensorImpl()->bump_version();
    const bool with_moments = uses_moments(member.group);
    if (with_moments) ++member.steps;
    const std::vector<at::Tensor> moments = with_moments ? moments_of(slot.bucket) : std::vector<at::Tensor>();

    const auto update_range = [&](int64_t begin, int64_t end) {
      const int64_t offset = begin * bucket.parameters.element_size();
      std::vector<const std::byte*> gradients;
      std::vector<std::byte*> replicas;
      for (int peer = 0; std::cmp_less(peer, bucket.parameters_by_rank.size()); ++peer) {
        if (unreduced) gradients.push_back(bucket.gradients_by_rank[peer] + offset);
        if (peer != rank) replicas.push_back(bucket.parameters_by_rank[peer] + offset);
      }
      if (!unreduced) gradients.push_back(buffer_of(bucket.gradients).data + offset);
      UpdateRun run{buffer_of(bucket.parameters).slice(begin, end - begin), gradients, reducer_->scale(), replicas};
      for (size_t i = 0; i < moments.size(); ++i)
        run.moments.at(i) = buffer_of(moments[i]).slice(begin - bucket.parts.start(rank), 0).data;
      update(run, member.group, member.steps);
    };
    constexpr int64_t kLeastPerThread = 32768;
    at::parallel_for(slot.owned_start, slot.owned_start + slot.owned_length, kLeastPerThread, update_range);
  }
}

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
  std::vector<std::vector<at::Tensor>> gathered(moments_.size());
  Dispatch::pass(
      world, {.operation = Operation::Gather, .root = 0, .label = Label("the optimizer's state")},
      [&](Collectives& ranks) {
        for (size_t bucket = 0; bucket < moments_.size(); ++bucket) {
          const Partition& parts = memory.buckets[bucket].parts;
          for (const at::Tensor& own : moments_[bucket]) {
            gathered[bucket].push_back(at::empty({world.rank() == 0 ? parts.total() : 0}, own.scalar_type()));
            ranks.gather(buffer_of(own), buffer_of(gathered[bucket].back()), parts, 0);
          }
        }
      });

  StateDict state = options_state();
  for (const Member& member : members_) {
    const Slot& slot = memory.slots[member.slot];
    state.set(concat("state.", slot.name, ".group"), member.group);
    if (member.steps == 0 || world.rank() != 0) continue;
    state.set(concat("state.", slot.name, ".step"), member.steps);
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
    const Slot& slot = memory.slots[member.slot];
    const int64_t part_start = memory.buckets[slot.bucket].parts.start(reducer_->world().rank());
    for (size_t i = 0; member.steps > 0 && i < moment_names_.size(); ++i) {
      const at::Tensor& own = moments_of(slot.bucket)[i];
      if (slot.owned_length == 0) continue;
      // The saved tensor is in the parameter's logical order, and the part is in that of its memory.
      const at::Tensor flat = at::empty({slot.parameter.numel()}, own.scalar_type());
      flat.as_strided(slot.gradient.sizes(), slot.gradient.strides())
          .copy_(state.get<at::Tensor>(key(member, moment_names_[i])));
      own.narrow(0, slot.owned_start - part_start, slot.owned_length)
          .copy_(flat.narrow(0, slot.owned_start - slot.offset, slot.owned_length));
    }
  }
}

}  // namespace lockstep::detail
