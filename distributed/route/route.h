#pragma once

#include <memory>
#include <vector>

#include <lockstep/distributed/route/gradient_writer.h>
#include <lockstep/distributed/route/shard_exchange.h>
#include <lockstep/distributed/route/shard_math.h>

namespace lockstep::detail {

BucketLayout bucket_layout(at::Device device);

/// A model's flat memory, with the parts of a step that depend on where that lies. They are chosen here, once, and no
/// other code asks which they are.
struct Route {
  /// Moves `parameters` into the memory. A collective.
  Route(const World& world, const std::vector<NamedTensor>& parameters, const DataParallelOptions& options);
  Route(const Route&) = delete;
  Route& operator=(const Route&) = delete;
  ~Route() = default;

  Buckets memory;
  GradientStore gradients{memory};
  std::unique_ptr<GradientWriter> writer;
  std::unique_ptr<ShardMath> math;
  std::unique_ptr<ShardExchange> exchange;  ///< Last, so that no bucket is still travelling when the others go.
};

}  // namespace lockstep::detail
