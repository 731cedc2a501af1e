#pragma once

#include <string>

#include <lockstep/engine/engine_base.h>

namespace lockstep::detail {

/// The event that follows each of `engine`'s optimizer steps. If that proves to be a wrong guess, the run fails with
/// the advice to set the `handler`'s `option`.
Trigger step_event(EngineBase& engine, const std::string& handler, const std::string& option);

}  // namespace lockstep::detail
