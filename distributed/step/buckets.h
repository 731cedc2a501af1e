#pragma once

#include <string>
#include <vector>

#include <lockstep/distributed/backends/buffer.h>
#include <lockstep/distributed/data_parallel.h>

namespace lockstep::detail {

/// A complex tensor as pairs of real numbers, which is how buckets and optimizers take it. Any other as it is.
at::Tensor as_real(const at::Tensor& tensor);

/// Parameters of one type, side by side in flat memory, and their gradients at the same offsets.
struct Bucket {
  at::Tensor parameters;
  at::Tensor gradients;
  std::vector<size_t> slots;

  /// Which rank reduces and updates which elements.
  Partition shards;

  /// Where each rank has this bucket, in rank order, if all can address each other's. Otherwise empty.
  std::vector<std::byte*> parameters_by_rank;
  std::vector<std::byte*> gradients_by_rank;
};

/// A trainable parameter's place in a bucket.
struct Slot {
  std::string name;
  at::Tensor parameter;
  at::Tensor gradient;  ///< Lies in the bucket, with the parameter's strides.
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
  std::vector<Slot> slots;      ///< In the model's order.
  std::vector<Bucket> buckets;  ///< From the model's end to its start, as backward tends to fill them.
  bool is_shared = false;       ///< Whether every rank can address the others' buckets. So can a lone rank.

  /// Whether the gradients have memory only during a step. See spare_memory.h.
  bool spares_gradients = false;

  /// Moves `parameters` there. A collective.
  Buckets(const World& world, const std::vector<NamedTensor>& parameters, const DataParallelOptions& options,
          const BucketLayout& layout);
};

}  // namespace lockstep::detail
