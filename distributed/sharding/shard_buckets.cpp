#include <lockstep/distributed/sharding/shard_buckets.h>

#include <ATen/ops/zeros.h>

#include <lockstep/distributed/route/route.h>
#include <lockstep/distributed/sharding/sharded_parameter.h>

namespace lockstep::detail {
namespace {

/// In the parameter's own type, of which a complex element is two of the bucket's.
at::Tensor in_own_type(const at::Tensor& real, const Slot& slot) {
  if (!slot.parameter.is_complex()) return real;
  return real.numel() == 0 ? real.new_empty({0}, slot.parameter.dtype()) : real.view(slot.parameter.scalar_type());
}

}  // namespace

std::shared_ptr<ParameterShards> shard_buckets(const World& world, const ShardOwners& owners,
                                               std::vector<Bucket>& buckets, const std::vector<Slot>& slots,
                                               const DataParallelOptions& options, at::Device device, ShardedUse use) {
  if (buckets.empty()) return nullptr;
  const int rank = owners.rank();
  std::vector<at::Tensor> owns;
  std::vector<Partition> parts;
  for (Bucket& bucket : buckets) {
    bucket.own_parameters = at::zeros({bucket.shards.length(rank)}, at::device(device).dtype(bucket.type));
    owns.push_back(bucket.own_parameters);
    parts.push_back(bucket.shards);
  }
  const bool is_building = use == ShardedUse::Building;
  const auto shards = std::make_shared<ParameterShards>(
      world, owners, owns, parts,
      is_building ? ParameterShards::Options{.buckets_kept = 0, .gathers_ahead = false}
                  : ParameterShards::Options{.gathers_ahead = options.overlap});

  for (size_t index = 0; index < buckets.size(); ++index) {
    const Bucket& bucket = buckets[index];
    const at::Tensor whole = bucket.own_parameters.new_zeros({bucket.shards.total()});
    for (const size_t member : bucket.slots) {
      const Slot& slot = slots[member];
      const at::Tensor& parameter = slot.parameter;
      TensorLayout layout{parameter.scalar_type(), parameter.sizes().vec(),
                          strides_for(parameter, options.channels_last)};
      in_own_type(slot.part_of(whole), slot).as_strided(layout.sizes, layout.strides).copy_(parameter.detach());
      const Share share{slot.shards.start(rank) / (parameter.is_complex() ? 2 : 1),
                        in_own_type(slot.own_part_of(bucket.own_parameters, bucket, rank), slot), owners.are_repeats(),
                        /*is_parameter=*/true};
      parameter.set_data(sharded_parameter(
          {slot.name, std::move(layout), shards, index, slot.offset * whole.element_size(), share, is_building}));
    }
    world.labelled(slots[bucket.slots.front()].name).broadcast(whole);
    bucket.own_parameters.copy_(part_of(whole, bucket.shards, rank));
  }
  return shards;
}

void shard_parameters(const World& world, const ShardOwners& owners, const std::vector<NamedTensor>& parameters,
                      DataParallelOptions options, at::Device device, ShardedUse use) {
  std::vector<Slot> slots;
  slots.reserve(parameters.size());
  for (const auto& [name, tensor] : parameters) slots.push_back({.name = name, .parameter = tensor});
  std::vector<Bucket> buckets =
      cut_buckets(slots, use == ShardedUse::Building ? 1 : options.bucket_bytes, bucket_layout(device), owners.size());
  options.channels_last = false;
  shard_buckets(world, owners, buckets, slots, options, device, use);
}

}  // namespace lockstep::detail
