#pragma once

#include <span>

#include <lockstep/distributed/step/buckets.h>
#include <lockstep/distributed/step/shard_update.h>

namespace lockstep::detail {

/// What an update may do in the other ranks' buckets, if those are shared.
struct PeerAccess {
  /// If not empty, the gradient is the sum of every rank's, each times its factor. Otherwise it is this rank's.
  std::span<const double> factors;

  /// Whether the new values go to every replica.
  bool writes_replicas = false;
};

/// Updates this rank's shard in one pass over its memory, with the gradient times `scale`.
void update_on_host(const Buckets& memory, int rank, const FusedShard& shard, double scale, const PeerAccess& peers);

}  // namespace lockstep::detail
