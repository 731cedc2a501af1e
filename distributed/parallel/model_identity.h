#pragma once

#include <string>

#include <lockstep/core/identity.h>
#include <lockstep/distributed/parallel/module_access.h>

namespace lockstep::detail {

/// What a model is beyond the names and shapes of its tensors: its graph, which is what its modules print of
/// themselves, its dropout rates, and which parameters are frozen. `title` names it in those parts' names.
Identity model_identity(const ModuleAccess& module, const std::string& title);

}  // namespace lockstep::detail
