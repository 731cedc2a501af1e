#pragma once

namespace lockstep::detail {

/// While any of these lives, SIGTERM, SIGINT and SIGUSR1 are noted instead of ending the process, and a second SIGINT
/// ends it at once. Afterwards the program's own handlers are back.
class StopSignals {
 public:
  /// In an elastic job, the launcher's request for a resize is one too.
  explicit StopSignals(bool is_elastic);
  StopSignals(const StopSignals&) = delete;
  StopSignals& operator=(const StopSignals&) = delete;
  ~StopSignals();

  [[nodiscard]] static bool received();
};

}  // namespace lockstep::detail
