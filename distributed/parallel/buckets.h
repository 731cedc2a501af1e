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
  Partition parts;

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

  /// The parameter's elements in this rank's part of the bucket, counted from the bucket's start. There may be none.
  int64_t owned_start = 0;
  int64_t owned_length = 0;

  /// Its elements of `flat`, which is laid out as the bucket is.
  [[nodiscard]] at::Tensor part_of(const at::Tensor& flat) const { return flat.narrow(0, offset, length); }

  /// The owned elements of `flat`, which is laid out as the bucket is from its element `flat_start` on.
  [[nodiscard]] at::Tensor owned_part_of(const at::Tensor& flat, int64_t flat_start = 0) const {
    return flat.narrow(0, owned_start - flat_start, owned_length);
  }
};

/// A model's trainable parameters in flat memory. The layout depends only on the model and the options.
struct Buckets {
  std::vector<Slot> slots;      ///< In the model's order.
  std::vector<Bucket> buckets;  ///< From the model's end to its start, as backward tends to fill them.
  bool shared = false;          ///< Whether every rank can address the others' buckets. So can a lone rank.

  /// Whether only ATen's operators touch this memory, as on a GPU, and not the host's own kernels. The parts of a
  /// bucket are then equal, and nothing is shared.
  bool generic = false;

  /// Moves `parameters` there. A collective.
  Buckets(const World& world, const std::vector<NamedTensor>& parameters, const DataParallelOptions& options);
};

}  // namespace lockstep::detail
