#pragma once

#include <lockstep/distributed/world.h>

namespace lockstep::detail {

/// An MPI program seeds its own generators, often alike on all ranks, which would then draw the same dropout masks. In
/// such a program, each rank whose seed a lower rank has too gets one that is derived from it. A collective.
void separate_dropout_seeds(const World& world);

}  // namespace lockstep::detail
