#pragma once

#include <vector>

#include <lockstep/distributed/sharding/shard_owners.h>
#include <lockstep/distributed/sharding/shard_server.h>

namespace lockstep::detail {

/// This rank's shards of a model's parameters. What it gathers at once is a *parcel*:
///
/// - A bucket.
/// - A float32 bucket rounded to 16 bits, which is all that autocast needs of a matrix, and half the bytes.
/// - The float32 vectors of all buckets, such as biases and norms' weights. Autocast leaves many of those as they are,
///   and each would otherwise need its whole bucket in float32 too.
class ParameterServer final : public ShardServer {
 public:
  struct Shards {
    struct OfBucket {
      at::Tensor own;
      Partition parts;
    };

    struct OfVector {
      at::Tensor own;  ///< A view of its bucket's.
      int64_t start;   ///< Of those elements, in the vectors' parcel.
    };

    std::vector<OfBucket> buckets;
    std::vector<OfVector> vectors;
    int64_t length_of_vectors = 0;
  };

  static constexpr size_t kVectors = 0;

  /// The parcel of a bucket, as it is or rounded to a 16-bit type.
  static size_t parcel_of(size_t bucket, std::optional<at::ScalarType> rounded_to = std::nullopt);

  ParameterServer(ShardOwners owners, Shards shards) : owners_(std::move(owners)), shards_(std::move(shards)) {}

  [[nodiscard]] size_t parcel_count() const { return parcel_of(shards_.buckets.size()); }
  [[nodiscard]] at::Device device() const { return shards_.buckets.front().own.device(); }
  [[nodiscard]] at::Tensor room_for(size_t parcel) const;

  void serve(Group& group, const Call& request, const at::Tensor& asked) override;

 private:
  [[nodiscard]] const Shards::OfBucket& bucket_in(size_t parcel) const;

  ShardOwners owners_;
  Shards shards_;
};

}  // namespace lockstep::detail
