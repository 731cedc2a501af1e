#pragma once

#include <functional>
#include <vector>

#include <lockstep/core/module.h>

namespace lockstep {
namespace detail {

using BlockTaker = std::function<void(const std::vector<NamedTensor>& parameters)>;

/// Set while DataParallel builds a model on this thread whose parameters are to be sharded.
inline thread_local const BlockTaker* block_taker = nullptr;

}  // namespace detail

/// Says that a part of a model has its first values. While DataParallel builds a model with sharded parameters, this is
/// a collective after which each rank keeps only its shard of rank 0's values. Otherwise it does nothing.
template <ModuleLike Module>
void block_built(const Module& block) {
  if (detail::block_taker != nullptr) (*detail::block_taker)(lockstep::named_parameters(block));
}

}  // namespace lockstep
