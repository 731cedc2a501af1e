#pragma once

#include <vector>

#include <c10/core/Device.h>

#include <lockstep/distributed/startup/meeting.h>

namespace lockstep::detail {

/// The cores that each rank of the job may use. Those of other machines have none here.
using CoresByRank = std::vector<std::vector<int>>;

CoresByRank cores_at_start(const Meeting& meeting);

/// Those with which any rank of this one's node started.
CpusByCore cpus_of_node(const LaunchInfo& launch, const Meeting& meeting);

/// If `lockstep launch` has bound the ranks, divides its cores again, so that each rank runs beside its GPU.
/// `numa_nodes` has that of the GPU of each of this node's ranks, and is empty on CPUs.
CoresByRank bind_near_gpus(const LaunchInfo& launch, const Meeting& meeting, const std::vector<int>& numa_nodes);

/// How many cores this rank has to itself, which need be no whole number.
double own_core_share(const LaunchInfo& launch, const Meeting& meeting, const CoresByRank& cores);

/// Gives LibTorch as many compute threads as this rank has cores, unless OMP_NUM_THREADS is set, and warns if the
/// launcher leaves cores idle.
void set_thread_count(const LaunchInfo& launch, const Meeting& meeting, const CoresByRank& cores, c10::Device device);

}  // namespace lockstep::detail
