#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>

#include <lockstep/distributed/replicated/replicated_stores.h>

namespace lockstep::detail {

FlatMemory::FlatMemory(const Buckets& memory, int copies, bool tries_to_share) : rank_(memory.world.rank()) {
  int64_t bytes = 0;
  for (const Bucket& bucket : memory.buckets) bytes += copies * bucket.bytes();
  if (tries_to_share) {
    shared_ = allocate_shared(memory.world, {.label = Label("DataParallel's buckets")}, bytes,
                              "the model is not in shared memory, so its steps are slower");
  }
  if (!shared_) private_ = at::zeros({bytes}, at::device(memory.world.device()).dtype(at::kByte));
}

at::Tensor FlatMemory::take(const Bucket& bucket, std::vector<std::byte*>& by_rank) {
  const int64_t start = std::exchange(taken_, taken_ + bucket.bytes());
  if (!shared_) {
    return at::from_blob(
        buffer_of(private_).data + start, {bucket.shards.total()}, [all = private_](void* /*data*/) {},
        private_.options().dtype(bucket.type), private_.device());
  }
  for (const auto& region : shared_->by_rank) by_rank.push_back(region.get() + start);
  return shared_tensor(shared_, by_rank[rank_], {bucket.shards.total()}, bucket.type);
}

}  // namespace lockstep::detail
