#include <lockstep/distributed/arithmetic/shard_math.h>

#include <ATen/Parallel.h>

#include <lockstep/distributed/arithmetic/host_loops.h>
#include <lockstep/distributed/backends/tensor_collectives.h>

namespace lockstep::detail {

std::vector<at::Tensor> ShardMath::own_gradients() const {
  std::vector<at::Tensor> shards;
  for (size_t slot = 0; slot < memory().slots.size() && !memory().owners.are_repeats(); ++slot) {
    const at::Tensor& shard = memory().slots[slot].own_gradient;
    if (gradients_.has_gradient(slot) && shard.numel() > 0) shards.push_back(shard);
  }
  return shards;
}

DeviceScalar ShardMath::sum_of_squares() const {
  double squares = 0;
  for (const at::Tensor& shard : own_gradients()) squares += sum_squares(buffer_of(shard));
  return world().labelled("the gradient's norm").all_reduce(squares);
}

void ShardMath::update(std::span<const FusedShard> shards, StepScale& scale) const {
  const double factor = scale.factor().value();
  for (const FusedShard& shard : shards) update_on_host(memory(), memory().owners.rank(), shard, factor, {});
}

void update_on_host(const Buckets& memory, int rank, const FusedShard& shard, double scale, const PeerAccess& peers) {
  const Slot& slot = memory.slots[shard.slot];
  const Bucket& bucket = memory.buckets[slot.bucket];
  const ShardState& state = *shard.state;
  static constexpr std::array kOwnFactor{1.0};

  const auto update_range = [&](int64_t begin, int64_t end) {
    const auto start_in = [&](const at::Tensor& flat) { return buffer_of(flat).slice(begin, 0).data; };
    const ptrdiff_t offset = (slot.offset + slot.shards.start(rank) + begin) * slot.own_parameter.element_size();
    std::vector<const std::byte*> gradients;
    gradients.reserve(peers.factors.size());
    std::vector<std::byte*> replicas;
    for (size_t peer = 0; peer < peers.factors.size(); ++peer)
      gradients.push_back(bucket.gradients_by_rank[peer] + offset);
    if (gradients.empty()) gradients.push_back(start_in(slot.own_gradient));
    for (int peer = 0; peers.writes_replicas && std::cmp_less(peer, bucket.parameters_by_rank.size()); ++peer) {
      if (peer != rank) replicas.push_back(bucket.parameters_by_rank[peer] + offset);
    }
    const std::span<const double> factors = peers.factors.empty() ? std::span<const double>(kOwnFactor) : peers.factors;
    UpdateRun run{buffer_of(slot.own_parameter).slice(begin, end - begin), {gradients, factors}, scale, replicas};
    for (size_t i = 0; keeps_state(shard.step) && i < state.tensors.size(); ++i) {
      run.moments.at(i) = start_in(state.tensors[i]);
    }
    if (state.master.defined()) run.master = start_in(state.master);
    apply_update(run, shard.step);
  };
  constexpr int64_t kPiece = 16384;  // Whole cache lines, and enough to repay a thread.
  const int64_t length = slot.own_parameter.numel();
  at::parallel_for(0, (length + kPiece - 1) / kPiece, 2,
                   [&](int64_t first, int64_t last) { update_range(first * kPiece, std::min(last * kPiece, length)); });
}

}  // namespace lockstep::detail
