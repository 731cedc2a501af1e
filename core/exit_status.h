#pragma once

namespace lockstep {

// The statuses with which `lockstep::run` and the `lockstep` program exit.

inline constexpr int kExitSuccess = 0;
inline constexpr int kExitFailure = 1;     ///< This rank threw, or the job failed with no one rank to blame.
inline constexpr int kExitUsage = 2;       ///< A flag or an environment variable is wrong.
inline constexpr int kExitStopped = 75;    ///< A signal stopped the run, which is saved and can be resumed.
inline constexpr int kExitBystander = 76;  ///< This rank ended because another one failed.

}  // namespace lockstep
