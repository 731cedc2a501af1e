#pragma once

#include <lockstep/engine/event.h>

namespace lockstep::detail {

/// Fired on every rank just before a Checkpointer takes its snapshot.
inline const Event kSavingCheckpoint("SavingCheckpoint", Event::Counter::Iteration);

}  // namespace lockstep::detail
