#pragma once

#include <array>

namespace lockstep::detail {

/// Where launchers that Lockstep cannot join by put a process's rank. One above 0 shows that there are others.
inline constexpr std::array kForeignRankVariables{"PMIX_RANK", "PMI_ID", "PALS_RANKID", "ALPS_APP_PE",
                                                  "FLUX_TASK_RANK"};

}  // namespace lockstep::detail
