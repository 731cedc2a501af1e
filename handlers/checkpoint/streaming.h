#pragma once

#include <string>

#include <lockstep/distributed/world.h>
#include <lockstep/handlers/checkpoint/draft.h>

namespace lockstep::detail {

/// Appends each rank's file of a part to the `draft` of `root`, in bounded memory. Of a replicated part, that is only
/// rank 0's. A collective.
void stream_part(const World& world, const std::string& name, const Snapshot::Part& part, int root, Draft& draft);

}  // namespace lockstep::detail
