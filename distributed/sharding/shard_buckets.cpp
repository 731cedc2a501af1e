#include <lockstep/distributed/sharding/shard_buckets.h>

#include <ATen/ops/zeros.h>

#include <lockstep/distributed/sharding/sharded_parameter.h>

namespace lockstep::detail {
namespace {

/// In the parameter's own type, of which a complex element is two of the bucket's.
at::Tensor in_own_type(const at::Tensor& real, const Slot& slot) {
  if (!slot.parameter.is_complex()) return real;
  return real.numel() == 0 ? real.new_empty({0}, slot.parameter.dtype()) : real.view(slot.parameter.scalar_type());
}

/// Adds float32 vectors to `shards` while they fit in a bucket, and returns where each slot starts among them.
std::map<size_t, int64_t> set_vectors_apart(ParameterServer::Shards& shards, const Buckets& memory) {
  constexpr int64_t kBytes = sizeof(float);
  const int64_t unit = memory.layout.alignment / kBytes;
  std::map<size_t, int64_t> starts;
  for (const Bucket& bucket : memory.buckets) {
    for (const size_t member : bucket.slots) {
      const Slot& slot = memory.slots[member];
      const int64_t start = shards.length_of_vectors;
      const int64_t end = start + (slot.length + unit - 1) / unit * unit;
      if (slot.parameter.dim() > 1 || slot.parameter.dtype() != at::kFloat || end * kBytes > memory.layout.bucket_bytes)
        continue;
      starts[member] = start;
      shards.length_of_vectors = end;
      if (slot.own_parameter.numel() > 0)
        shards.vectors.push_back({slot.own_parameter, start + slot.shards.start(memory.owners.rank())});
    }
  }
  return starts;
}

}  // namespace

std::shared_ptr<ParameterShards> shard_buckets(Buckets& memory, at::Device device,
                                               const ParameterShards::Options& options) {
  const auto& [world, owners, cuts, slots, buckets] = memory;
  if (buckets.empty()) return nullptr;
  const int rank = owners.rank();
  ParameterServer::Shards own;
  for (size_t index = 0; index < buckets.size(); ++index) {
    const Bucket& bucket = buckets[index];
    memory.set_own_parameters(index, at::zeros({bucket.shards.length(rank)}, at::device(device).dtype(bucket.type)));
    own.buckets.push_back({bucket.own_parameters, bucket.shards});
  }
  const auto vectors = options.is_building ? std::map<size_t, int64_t>() : set_vectors_apart(own, memory);
  const auto shards =
      std::make_shared<ParameterShards>(world, std::make_shared<ParameterServer>(owners, std::move(own)), options);

  for (size_t index = 0; index < buckets.size(); ++index) {
    const Bucket& bucket = buckets[index];
    const at::Tensor whole = bucket.own_parameters.new_zeros({bucket.shards.total()});
    for (const size_t member : bucket.slots) {
      const Slot& slot = slots[member];
      const at::Tensor& parameter = slot.parameter;
      TensorLayout layout{parameter.scalar_type(), parameter.sizes().vec(), strides_for(parameter, cuts.channels_last)};
      in_own_type(slot.part_of(whole), slot).as_strided(layout.sizes, layout.strides).copy_(parameter.detach());
      const Share share{slot.shards.start(rank) / (parameter.is_complex() ? 2 : 1),
                        in_own_type(slot.own_parameter, slot), owners.are_repeats(),
                        /*is_parameter=*/true};
      const bool is_apart = vectors.contains(member);
      const int64_t offset = (is_apart ? vectors.at(member) : slot.offset) * whole.element_size();
      parameter.set_data(
          sharded_parameter({slot.name, std::move(layout), shards, is_apart ? std::nullopt : std::optional(index),
                             offset, share, options.is_building}));
    }
    world.labelled(slots[bucket.slots.front()].name).broadcast(whole);
    bucket.own_parameters.copy_(part_of(whole, bucket.shards, rank));
  }
  return shards;
}

}  // namespace lockstep::detail
