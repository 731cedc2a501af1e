#pragma once

#include <vector>

#include <lockstep/distributed/step/gradient_collector.h>
#include <lockstep/distributed/step/step_totals.h>

namespace lockstep::detail {

/// Adds up the gradients of a step's micro-batches over the ranks, at least in each rank's own shards. `reduce`,
/// `finish` and `complete_shards` are collectives.
class GradientSum {
 public:
  struct MicroBatch {
    Weighting weighting;
    bool is_first;
    bool is_last;
  };

  struct Handover {
    Weighting on_arrival;  ///< The part of the weighting that the sum does not apply itself.
    Departure departure;   ///< The earliest that it has a use for.
    bool takes_all;        ///< Whether every bucket has to leave by the micro-batch's end.
  };

  virtual ~GradientSum() = default;

  /// Throws for a micro-batch that it cannot add, before the step has changed.
  virtual void check(bool /*has_weight*/, bool /*is_last*/) {}

  virtual Handover begin_micro_batch(const MicroBatch& micro_batch) = 0;

  /// Starts to sum a bucket's gradients over the ranks. All call it for each bucket, as their Handover says.
  virtual void reduce(size_t bucket, bool in_background) = 0;

  virtual void end_micro_batch(const StepTotals& /*totals*/) {}

  /// Makes what follows wait for those sums. Returns the totals of all ranks, and adds up `counts` in place.
  virtual StepTotals finish(const StepTotals& own, std::vector<double>& counts) = 0;

  /// Does any summing that was put off, so that this rank's shards can be read. `reader` names the call in errors.
  virtual void complete_shards(const char* /*reader*/) {}

  /// Drops the step.
  virtual void abandon() noexcept = 0;
};

}  // namespace lockstep::detail
