#include <lockstep/distributed/optim/sharded_optimizer.h>

#include <bit>
#include <cmath>

#include <ATen/Parallel.h>
#include <ATen/ops/_foreach_add.h>
#include <ATen/ops/rsub.h>

#include <lockstep/core/random.h>
#include <lockstep/distributed/dispatch.h>
#include <lockstep/distributed/optim/fused_update.h>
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
    moments_[bucket].push_back(source.parameters.new_zeros({source.parts.length(reducer_->world().rank())},
                                                           moment_type(source.parameters.scalar_type())));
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
  // A parameter's first step starts its moments, so the host has to know whether that one is skipped.
  if (std::ranges::any_of(members_, [&](const Member& member) {
        return member.steps == 0 && reducer_->has_gradient(member.slot) && uses_moments(member.group);
      })) {
    reducer_->resolve();
  }

  reducer_->note_applied();
  for (const Member& member : members_) reducer_->note_applied_in_shards(member.slot);
  uint64_t own_fingerprint = fingerprint();
  std::vector<int> dissenters;
  const auto work = [&](Group& group, const Call& call) {
    // Past the gate every rank is here, so its gradients are complete and nothing reads its parameters.
    const auto body = [&](auto& ranks) {
      for (int rank = 1; rank < group.size(); ++rank) {
        if (group.attached_value<uint64_t>(rank) != group.attached_value<uint64_t>(0)) dissenters.push_back(rank);
      }
      if (!dissenters.empty()) return;
      count_step();
      update_and_publish(ranks);
    };
    const Buffer attachment = Buffer::of_bytes(&own_fingerprint, sizeof(own_fingerprint));
    reducer_->memory().generic ? group.carry(call, attachment, body) : group.pass(call, attachment, body);
  };
  const World& world = reducer_->world();
  reducer_->replicas().excuse([&] {
    Dispatch::run(world, Plan{Call{.operation = Operation::Update, .label = Label("the optimizer's step")}, work,
                              world.device()});
  });
  if (!dissenters.empty()) {
    fail("the optimizer's options, groups or cleared gradients on ", name_ranks(dissenters),
         " differ from those on rank 0. Change them, the learning rate included, on every rank");
  }
  // Only now, since the divisor's memory must outlast its use on the communication stream.
  if (reducer_->memory().generic && can_divide_in_place()) reducer_->note_divided();
}

void ShardedOptimizer::count_step() {
  const Buckets& memory = reducer_->memory();
  const at::Device device = reducer_->world().device();
  updated_.clear();
  for (Member& member : members_) {
    if (!reducer_->has_gradient(member.slot)) continue;
    const Slot& slot = memory.slots[member.slot];
    updated_[slot.bucket].push_back(&member);
    slot.parameter.unsafeGetTensorImpl()->bump_version();
    if (!uses_moments(member.group)) continue;
    static_cast<void>(moments_of(slot.bucket));  // All ranks must have them, to gather them later.
    if (member.steps++ == 0 && memory.generic) member.steps_on_device = Figure(0).tensor(device, at::kFloat);
  }
}

void ShardedOptimizer::update_and_publish(Collectives& host) {
  {
    const Span span(SpanKind::Compute, "update");
    for (const auto& [bucket, members] : updated_) {
      for (const Member* member : members) update_on_host(*member);
    }
  }
  const Buckets& memory = reducer_->memory();
  if (memory.shared) return host.barrier();
  for (const auto& [bucket, members] : updated_) {
    host.all_gather(buffer_of(memory.buckets[bucket].parameters), memory.buckets[bucket].parts);
  }
}

void ShardedOptimizer::update_on_host(const Member& member) {
  const int rank = reducer_->world().rank();
  const bool unreduced = reducer_->stage() == Reducer::Stage::Local;
  const Slot& slot = reducer_->memory().slots[member.slot];
  const Bucket& bucket = reducer_->memory().buckets[slot.bucket];
  const std::vector<at::Tensor> moments =
      uses_moments(member.group) ? moments_of(slot.bucket) : std::vector<at::Tensor>();
  const UpdateStep rule = step_of(member.group, member.steps);
  const double scale = reducer_->scale().value();
  const std::vector<double> factors = unreduced ? reducer_->factors() : std::vector{1.0};

  const auto update_range = [&](int64_t begin, int64_t end) {
    const int64_t offset = begin * bucket.parameters.element_size();
    std::vector<const std::byte*> gradients;
    std::vector<std::byte*> replicas;
    for (int peer = 0; std::cmp_less(peer, bucket.parameters_by_rank.size()); ++peer) {
      if (unreduced) gradients.push_back(bucket.gradients_by_rank[peer] + offset);
      if (peer != rank) replicas.push_back(bucket.parameters_by_rank[peer] + offset);
    }
    if (!unreduced) gradients.push_back(buffer_of(bucket.gradients).data + offset);
    UpdateRun run{buffer_of(bucket.parameters).slice(begin, end - begin), {gradients, factors}, scale, replicas};
    for (size_t i = 0; i < moments.size(); ++i)
      run.moments.at(i) = buffer_of(moments[i]).slice(begin - bucket.parts.start(rank), 0).data;
    apply_update(run, rule);
  };
  constexpr int64_t kPiece = 16384;  // Whole cache lines, and enough to repay a thread.
  at::parallel_for(0, (slot.owned_length + kPiece - 1) / kPiece, 2, [&](int64_t first, int64_t last) {
    update_range(slot.owned_start + first * kPiece, slot.owned_start + std::min(last * kPiece, slot.owned_length));
  });
}

void ShardedOptimizer::update_and_publish(TensorCollectives& ranks) {
  update_with_aten();
  const Buckets& memory = reducer_->memory();
  for (const auto& [bucket, members] : updated_) {
    ranks.all_gather(memory.buckets[bucket].parameters, memory.buckets[bucket].parts);
  }
}

const std::vector<at::Tensor>& ShardedOptimizer::parts_of(Member& member) {
  const Slot& slot = reducer_->memory().slots[member.slot];
  const Bucket& bucket = reducer_->memory().buckets[slot.bucket];
  std::vector<at::Tensor>& parts = member.parts;
  if (parts.empty()) parts = {slot.owned_part_of(bucket.parameters), slot.owned_part_of(bucket.gradients)};
  if (parts.size() == 2 && uses_moments(member.group)) {
    for (const at::Tensor& moment : moments_of(slot.bucket)) {
      parts.push_back(slot.owned_part_of(moment, bucket.parts.start(reducer_->world().rank())));
    }
  }
  return parts;
}

/// ATen's kernels divide in float32, and leave the quotients in the buckets. Those must then hold no other gradient.
bool ShardedOptimizer::can_divide_in_place() const {
  const Buckets& memory = reducer_->memory();
  size_t divided = 0;
  for (const auto& [bucket, members] : updated_) {
    if (memory.buckets[bucket].gradients.scalar_type() == at::kFloat) divided += members.size();
  }
  size_t held = 0;
  for (size_t slot = 0; slot < memory.slots.size(); ++slot) held += reducer_->has_gradient(slot) ? 1 : 0;
  return divided == held;
}

/// One list for all buckets keeps a GPU busy. Where gradients have to be copied, a list for each bounds the memory.
void ShardedOptimizer::update_with_aten() {
  const Span span(SpanKind::Compute, "update");
  const int rank = reducer_->world().rank();
  const auto on_device = [&](const Figure& figure) { return figure.tensor(reducer_->world().device(), at::kFloat); };

  const at::Tensor applies = on_device(reducer_->applies());
  std::vector<at::Tensor> counters;
  for (const auto& [bucket, members] : updated_) {
    for (const Member* member : members) {
      if (uses_moments(member->group)) counters.push_back(member->steps_on_device);
    }
  }
  if (!counters.empty()) at::_foreach_add_(counters, applies);

  const bool in_place = can_divide_in_place();
  const Figure scale = in_place ? 1 : reducer_->scale();
  std::optional<at::Tensor> divisor;
  std::optional<at::Tensor> skips;
  if (in_place && !reducer_->divisor().is(1)) divisor = on_device(reducer_->divisor());
  if (!reducer_->applies().is_known()) skips = at::rsub(applies, 1);

  std::map<std::pair<size_t, bool>, FusedUpdate> updates;  // By group, and whether it is the parameter's first.
  const auto apply_updates = [&] {
    for (const auto& [key, update] : std::exchange(updates, {})) {
      update.apply(step_of(key.first, key.second ? 1 : 2), divisor, skips);
    }
  };
  for (const auto& [index, members] : updated_) {
    const Bucket& bucket = reducer_->memory().buckets[index];
    const at::Tensor scaled = in_place ? at::Tensor() : scale.times(part_of(bucket.gradients, bucket.parts, rank));
    for (Member* member : members) {
      const Slot& slot = reducer_->memory().slots[member->slot];
      if (slot.owned_length == 0) continue;
      const std::vector<at::Tensor>& parts = parts_of(*member);
      FusedUpdate& update = updates[{member->group, member->steps == 1}];
      update.parameters.push_back(parts[0]);
      update.gradients.push_back(in_place ? parts[1] : slot.owned_part_of(scaled, bucket.parts.start(rank)));
      if (!uses_moments(member->group)) continue;
      update.step_counts.push_back(member->steps_on_device);
      for (size_t i = 0; i < moment_names_.size(); ++i) update.moments.at(i).push_back(parts[2 + i]);
    }
    if (!in_place) apply_updates();
  }
  apply_updates();
}

}  // namespace lockstep::detail
