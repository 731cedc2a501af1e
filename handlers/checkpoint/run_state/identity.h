#pragma once

#include <filesystem>

#include <lockstep/engine/engine_base.h>

// A run's identity in its checkpoints, where it is an entry of the engine's part.

namespace lockstep::detail {

/// Adds the program's flags and the tracked models and optimizers to the engine's identity, as they are before any
/// checkpoint or step has changed them, and throws unless the ranks agree. A collective.
void complete_identity(EngineBase& engine, const World& world);

StateDict state_with_identity(EngineBase& engine);

/// For an engine that has just been loaded from `checkpoint`. It throws or logs for each part that has changed, as that
/// part asks. The data is compared only by the run that goes on, which may be a later stage's. A collective.
void check_resumed_identity(EngineBase& engine, const World& world, const StateDict& engine_state,
                            const std::filesystem::path& checkpoint, bool strict);

}  // namespace lockstep::detail
