#pragma once

#include <string>
#include <vector>

#include <lockstep/distributed/backends/buffer.h>
#include <lockstep/distributed/data_parallel.h>
#include <lockstep/distributed/sharding/shard_owners.h>

namespace lockstep::detail {

class ParameterShards;

/// A complex tensor as pairs of real numbers, which is how buckets and optimizers take it. Any other as it is.
at::Tensor as_real(const at::Tensor& tensor);

/// Parameters of one type, side by side in flat memory, and their gradients at the same offsets.
struct Bucket {
  at::ScalarType type;
  at::Tensor parameters;  ///< Undefined if they are sharded.
  at::Tensor gradients;   ///< If they are sharded, defined only while it fills, and once they are made whole.
  std::vector<size_t> slots;

  /// Which of the owners reduces and updates which elements.
  Partition shards;

  /// This rank's.
  at::Tensor own_parameters;
  at::Tensor own_gradients;

  /// Where each rank has this bucket, in rank order, if all can address each other's. Otherwise empty.
  std::vector<std::byte*> parameters_by_rank;
  std::vector<std::byte*> gradients_by_rank;
};

/// A trainable parameter's place in a bucket.
struct Slot {
  std::string name;
  at::Tensor parameter;
  at::Tensor gradient;  ///< Lies in the bucket, with the parameter's strides. A meta tensor while that has no memory.
  size_t bucket = 0;
  int64_t offset = 0;
  int64_t length = 0;  ///< In the bucket's real numbers.

  /// Which of its elements are in which rank's shard of the bucket. A rank may have none.
  Partition shards;

  /// This rank's, flat.
  at::Tensor own_parameter;
  at::Tensor own_gradient;

  /// Its elements of `flat`, which is laid out as the bucket is.
  [[nodiscard]] at::Tensor part_of(const at::Tensor& flat) const { return flat.narrow(0, offset, length); }

  /// The same for `own`, which is laid out as that rank's shard of the bucket is.
  [[nodiscard]] at::Tensor own_part_of(const at::Tensor& own, const Bucket& home, int rank) const;

  /// A view of all its elements, given `flat` and in the order of memory, in the shape of `as_real(parameter)`.
  [[nodiscard]] at::Tensor shaped(const at::Tensor& flat) const {
    const at::Tensor like = as_real(gradient);
    return flat.as_strided(like.sizes(), like.strides());
  }
};

/// What a route needs of the buckets.
struct BucketLayout {
  int64_t alignment;  ///< In bytes, of each slot and each shard.
  bool equal_shards;
  bool tries_shared_memory;
};

/// A model's trainable parameters in flat memory. The layout depends only on the model and the options.
struct Buckets {
  ShardOwners owners;
  std::vector<Slot> slots;      ///< In the model's order.
  std::vector<Bucket> buckets;  ///< From the model's end to its start, as backward tends to fill them.
  bool is_shared = false;       ///< Whether every rank can address the others' buckets. So can a lone rank.

  /// Whether the gradients have memory only during a step. See spare_memory.h.
  bool spares_gradients = false;

  bool shards_gradients = false;
  std::shared_ptr<ParameterShards> parameter_shards;  ///< Null unless they are sharded.

  /// Moves `parameters` there. Sharded ones get rank 0's values. A collective.
  Buckets(const World& world, const std::vector<NamedTensor>& parameters, const DataParallelOptions& options,
          const BucketLayout& layout);

  /// Makes `block` the memory of a bucket's sharded gradients. It may be undefined.
  void set_gradients(size_t bucket, const at::Tensor& block);
};

/// Gives each slot its place, and returns the buckets, which have no memory yet.
std::vector<Bucket> cut_buckets(std::vector<Slot>& slots, int64_t bucket_bytes, const BucketLayout& layout, int owners);

/// Those with which a parameter is stored.
std::vector<int64_t> strides_for(const at::Tensor& parameter, bool channels_last);

}  // namespace lockstep::detail
