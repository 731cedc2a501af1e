#pragma once

#include <memory>
#include <string>

#include <lockstep/distributed/sharding/parameter_shards.h>

namespace lockstep::detail {

struct ShardedPlace {
  std::string name;
  TensorLayout layout;
  std::shared_ptr<ParameterShards> shards;
  std::optional<size_t> bucket;  ///< Nothing if it is gathered with the vectors.
  int64_t offset;                ///< In bytes, within its parcel.
  Share share;

  /// Whether an edit may differ between the ranks, as first values may. Rank 0's then counts.
  bool takes_first_edit = false;
};

/// A tensor that any operator can use like the whole parameter. One that writes to it is a collective.
at::Tensor sharded_parameter(ShardedPlace place);

}  // namespace lockstep::detail
