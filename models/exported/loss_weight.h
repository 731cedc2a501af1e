#pragma once

#include <lockstep/models/exported/program.h>

namespace lockstep::detail::exported {

/// If the program's own loss comes from one mean cross entropy, adds an output for what that is the mean over: the
/// targets that are not ignored. Ranks whose rows are padded differently must count by it, and not by their rows.
void add_loss_weight(Program& program);

}  // namespace lockstep::detail::exported
