#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <string>

#include <lockstep/engine/engine_base.h>

// The state of a whole run: the engine's own, what it tracks, and the ranks' random generators. All but
// `restore_generators` are collectives.

namespace lockstep::detail {

/// Throws now what would otherwise spoil the first save or the resume: ranks that track different objects, or an object
/// that cannot give its state.
void check_run_can_be_saved(EngineBase& engine, const World& world);

/// A copy of every part on rank 0, which later steps do not change. It is empty on the other ranks.
std::map<std::string, StateDict> snapshot_run(EngineBase& engine, const World& world);

/// What puts back all that the engine tracks, and the generators, but not the engine's own state. Each rank keeps a
/// copy, so that calls no collective unless a tracked object does.
std::function<void()> remember_run(EngineBase& engine, const World& world);

/// Loads the checkpoint at `path`, which only rank 0 reads, and throws a list of all that does not fit. Unless
/// `strict`, a part that only one side has is a warning. Returns the generators' part, for `restore_generators`.
StateDict restore_run(EngineBase& engine, const World& world, const std::filesystem::path& path, bool strict);

void restore_generators(const StateDict& generators, const World& world, int64_t iteration);

/// Runs `work` on rank 0, and gives every rank its result or its error.
std::string on_rank_zero_for_all(const World& world, const std::function<std::string()>& work);

}  // namespace lockstep::detail
