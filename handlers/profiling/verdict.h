#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace lockstep {

/// Parts of a rank's time, or of the time of all ranks. They add up to 1, unless no time has passed.
struct TimeShares {
  double data = 0;
  double compute = 0;

  /// The time in collectives that held up the training is communication as far as every rank spent it in the same
  /// iteration. What a rank spent beyond that, it was waiting for another.
  double communication = 0;
  double waiting = 0;

  double handlers = 0;
};

/// Where a run's time went.
struct TimelineVerdict {
  int64_t iterations = 0;
  TimeShares overall;
  std::vector<TimeShares> ranks;

  /// The rank that the others wait for: if waiting is 5% of the time or more, and two thirds of it are for one rank.
  std::optional<int> waited_for;

  /// "data", "compute", "communication", "waiting" or "handlers": the largest share. But if that is waiting for one
  /// rank, what that rank is slow at.
  std::string bottleneck;

  /// A table, and a sentence or two.
  std::string text;
};

namespace detail {

/// One rank's seconds in one iteration, or in several.
struct Spent {
  double data = 0;
  double compute = 0;
  double collectives = 0;
  double handlers = 0;
};

class VerdictBuilder {
 public:
  explicit VerdictBuilder(int ranks = 1) : ranks_(ranks) {}

  /// Takes one iteration of every rank.
  void add(std::span<const Spent> by_rank);

  [[nodiscard]] TimelineVerdict verdict(int64_t iterations) const;

 private:
  struct Totals {
    TimeShares seconds;
    double others_waited = 0;
  };

  std::vector<Totals> ranks_;
};

}  // namespace detail
}  // namespace lockstep
