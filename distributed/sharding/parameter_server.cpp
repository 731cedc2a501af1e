#include <lockstep/distributed/sharding/parameter_server.h>

#include <algorithm>
#include <array>

#include <c10/core/InferenceMode.h>

#include <lockstep/core/stream.h>

namespace lockstep::detail {
namespace {

/// The parcels of each bucket, which follow that of the vectors.
constexpr std::array<std::optional<at::ScalarType>, 3> kRoundings{std::nullopt, at::kBFloat16, at::kHalf};

}  // namespace

size_t ParameterServer::parcel_of(size_t bucket, std::optional<at::ScalarType> rounded_to) {
  return 1 + bucket * kRoundings.size() + (std::ranges::find(kRoundings, rounded_to) - kRoundings.begin());
}

const ParameterServer::Shards::OfBucket& ParameterServer::bucket_in(size_t parcel) const {
  return shards_.buckets.at((parcel - 1) / kRoundings.size());
}

at::Tensor ParameterServer::room_for(size_t parcel) const {
  const c10::InferenceMode for_any_thread(false);
  if (parcel == kVectors) return shards_.buckets.front().own.new_empty({shards_.length_of_vectors}, at::kFloat);
  const auto& [own, parts] = bucket_in(parcel);
  return own.new_empty({parts.total()}, kRoundings[(parcel - 1) % kRoundings.size()].value_or(own.scalar_type()));
}

void ParameterServer::serve(Group& group, const Call& request, const at::Tensor& asked) {
  const auto parcel = static_cast<size_t>(ShardRequest::of(request).bucket);
  use_device(device());
  const OnSideStream aside(device(), SideStream::Communication);
  const at::Tensor whole = asked.defined() ? asked : room_for(parcel);
  TensorCollectives& owners = owners_.collectives(group, request);
  if (parcel == kVectors) {
    whole.zero_();
    for (const auto& [own, start] : shards_.vectors) whole.narrow(0, start, own.numel()).copy_(own);
    return owners.all_reduce(whole.view(at::kInt), {});  // As integers, adding zeros changes no bit.
  }
  const auto& [own, parts] = bucket_in(parcel);
  part_of(whole, parts, owners_.rank()).copy_(own);
  owners.all_gather(whole, parts);
}

}  // namespace lockstep::detail
