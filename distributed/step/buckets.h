#pragma once

#include <functional>
#include <string>
#include <vector>

#include <lockstep/core/module.h>
#include <lockstep/distributed/backends/buffer.h>
#include <lockstep/distributed/sharding/shard_owners.h>

namespace lockstep::detail {

/// A complex tensor as pairs of real numbers, which is how buckets and optimizers take it. Any other as it is.
at::Tensor as_real(const at::Tensor& tensor);

/// Those with which a parameter is stored.
std::vector<int64_t> strides_for(const at::Tensor& parameter, bool channels_last);

/// Parameters of one type, side by side in flat memory, and their gradients at the same offsets.
struct Bucket {
  at::ScalarType type;
  at::Tensor parameters;  ///< Undefined if they are sharded.
  at::Tensor gradients;   ///< Undefined while their store gives them no memory.
  std::vector<size_t> slots;

  /// Which of the owners reduces and updates which elements.
  Partition shards;

  /// This rank's.
  at::Tensor own_parameters;
  at::Tensor own_gradients;

  /// Where each rank has this bucket, in rank order, if all can address each other's. Otherwise empty.
  std::vector<std::byte*> parameters_by_rank;
  std::vector<std::byte*> gradients_by_rank;

  [[nodiscard]] int64_t bytes() const { return shards.total() * static_cast<int64_t>(c10::elementSize(type)); }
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

  /// Its elements of `flat` in the parameter's shape. The result keeps `flat` alive but is no view of it: it has its
  /// own version counter, and `torch::save` writes only its own elements.
  [[nodiscard]] at::Tensor alias_in(const at::Tensor& flat, at::IntArrayRef strides) const;

  /// A view of all its elements, given `flat` and in the order of memory, in the shape of `as_real(parameter)`.
  [[nodiscard]] at::Tensor shaped(const at::Tensor& flat) const {
    const at::Tensor like = as_real(gradient);
    return flat.as_strided(like.sizes(), like.strides());
  }
};

struct BucketLayout {
  int64_t bucket_bytes;
  int64_t alignment;  ///< In bytes, of each slot and each shard.
  bool equal_shards;
  bool channels_last = false;
};

/// The places of a model's parameters in buckets, which depend only on the model and the layout. A ParameterStore and
/// a GradientStore give them memory.
struct Buckets {
  World world;
  ShardOwners owners;
  BucketLayout layout;
  std::vector<Slot> slots;      ///< In the model's order.
  std::vector<Bucket> buckets;  ///< From the model's end to its start, as backward tends to fill them.

  Buckets(World ranks, ShardOwners dividers, const std::vector<NamedTensor>& parameters, const BucketLayout& cuts);

  // Each sets that member of a bucket, and its slots' parts of it. The gradients may be undefined.
  void set_own_parameters(size_t bucket, const at::Tensor& own);
  void set_own_gradients(size_t bucket, const at::Tensor& own);
  void set_gradients(size_t bucket, const at::Tensor& block);

  /// Runs `body` among the owners, as one collective of the world.
  void exchange(Operation operation, const char* label, const std::function<void(TensorCollectives&)>& body) const;
};

}  // namespace lockstep::detail
