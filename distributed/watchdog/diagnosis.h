#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <lockstep/core/text.h>

namespace lockstep::detail {

/// The first sign that the job has failed.
struct Alarm {
  enum class Kind : uint8_t {
    Threw,      ///< `rank`'s program threw `text`.
    Mismatch,   ///< Ranks called different collectives, as `text` lists.
    Transport,  ///< `rank`'s back end failed with `text`, perhaps because of another rank.
    Overdue,    ///< `rank` has waited past the timeout for the group of `members`.
    Lost,       ///< `rank` has died or fallen silent.
  };

  Kind kind = Kind::Lost;
  int rank = 0;
  std::string text;
  std::vector<int> members;
};

/// What the watchdog learns of a rank once an alarm is raised.
struct RankStatus {
  /// A launcher ends the others soon after the first death, so those that are DeadLater are not at fault.
  enum class State : uint8_t { Running, Waiting, Silent, Dead, DeadLater, Unknown };

  State state = State::Unknown;
  std::string collective;  ///< The one it waits in, or else its latest.
};

/// Why the job failed.
struct Verdict {
  std::string cause;
  std::string context;        ///< What the other ranks were waiting in. May be empty.
  int thrower = -1;           ///< The rank whose exception `cause` is, if any.
  std::vector<int> culprits;  ///< Empty if no rank is to blame more than the others.
  std::vector<int> lost;      ///< The ranks that can no longer speak.

  /// The whole message, as `reader` should print it.
  [[nodiscard]] std::string message_for(int reader) const;
};

Verdict diagnose(const Alarm& alarm, const std::vector<RankStatus>& statuses, Seconds timeout);

/// One indented line for each distinct text, such as "rank 0, rank 2: barrier()". Ranks with no text are left out.
std::string list_by_rank(const std::vector<int>& ranks, const std::vector<std::string>& texts);

}  // namespace lockstep::detail
