#pragma once

#include <functional>
#include <memory>

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <lockstep/distributed/backends/tensor_collectives.h>

namespace lockstep::detail {

using Work = c10::intrusive_ptr<c10d::Work>;

/// Collectives on one NCCL communicator. `watch` is given each operation that has been queued.
std::unique_ptr<TensorCollectives> make_nccl_collectives(c10::intrusive_ptr<c10d::Backend> communicator,
                                                         std::function<void(const Work&)> watch);

/// Those of a lone rank, which needs no communicator. `watch` is called for each, so that its GPU is still timed.
std::unique_ptr<TensorCollectives> make_lone_collectives(std::function<void()> watch);

}  // namespace lockstep::detail
