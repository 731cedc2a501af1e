#pragma once

#include <functional>
#include <set>
#include <string>

#include <lockstep/engine/engine_base.h>
#include <lockstep/handlers/checkpoint/reader.h>
#include <lockstep/handlers/checkpoint/snapshot.h>

// The state of a whole run: the engine's own, what it tracks, and the ranks' random generators. All but
// `restore_generators` are collectives.

namespace lockstep::detail {

/// Throws now what would otherwise spoil the first save or the resume: ranks that track different objects or differ in
/// their identity, or an object that cannot give its state.
void check_run_can_be_saved(EngineBase& engine, const World& world);

/// Of a user's shared object that differs between the ranks it keeps each rank's, and says so unless that is among the
/// `warned_of`.
Snapshot snapshot_run(EngineBase& engine, const World& world, std::set<std::string>& warned_of);

/// What puts back all that the engine tracks, and the generators, but not the engine's own state. Each rank keeps a
/// copy, or its share of one, so that calls no collective unless a tracked object does.
std::function<void()> remember_run(EngineBase& engine, const World& world);

/// Loads a checkpoint, and throws a list of all that does not fit, or that it is of another job. Unless `strict`, the
/// latter and a part that only one side has are warnings. Returns the generators' part, for `restore_generators`.
StateDict restore_run(EngineBase& engine, const World& world, const CheckpointReader& checkpoint, bool strict);

void restore_generators(const StateDict& generators, const World& world, int64_t iteration);

}  // namespace lockstep::detail
