#include <lockstep/distributed/step/step.h>

#include <c10/core/GradMode.h>

#include <lockstep/core/log.h>
#include <lockstep/core/tensor_text.h>
#include <lockstep/core/trace.h>
#include <lockstep/distributed/parallel/autograd_collectives.h>
#include <lockstep/torch_internals/backward_on_this_thread.h>
#include <lockstep/torch_internals/gradient_hooks.h>

namespace lockstep::detail {

/// One backward pass, for all the models that share its loss.
struct Step::Pass {
  explicit Pass(const at::Tensor& loss) : graph(loss), stray_leaves(find_stray_leaves(graph)) {}

  /// A model's own collectives add up the ranks' gradients within backward, so those must already be in proportion
  /// there, and rows without weight get gradients from the other ranks' losses. That makes this a collective.
  void weigh(const std::vector<Step*>& steps, const DeviceScalar& weight) {
    const auto coupled = std::ranges::find_if(steps, [](const Step* step) { return step->options_.holds_collectives; });
    has_collectives = coupled != steps.end();
    // With several models, or a model's own collectives, the order of the calls could differ between ranks.
    allows_overlap = steps.size() == 1 && !has_collectives;
    has_weight = weight.is_above(0);
    weighting = {weight, has_weight};
    if (!has_collectives) return;
    const DeviceScalar mean = sum_weights((*coupled)->world(), weight) / (*coupled)->world().size();
    share = (weight / mean).where(has_weight, 0);
    weighting = {mean, 1};
  }

  LossGraph graph;
  std::vector<at::Tensor> stray_leaves;
  std::vector<at::Tensor> trained;  ///< The parameters that autograd is to fill.
  DeviceScalar has_weight;
  Weighting weighting;
  DeviceScalar share = 1;  ///< The part of the weight that autograd does see.
  bool has_collectives = false;
  bool allows_overlap = false;
};

void Step::add(const std::vector<Step*>& steps, const MicroBatch& micro_batch) {
  Pass pass(micro_batch.mean_loss);
  for (Step* step : steps) step->check_ready(micro_batch, !pass.stray_leaves.empty());
  try {
    const Span span(SpanKind::Compute, "backward");
    pass.weigh(steps, micro_batch.weight);
    for (Step* step : steps) step->begin_micro_batch(micro_batch, pass);
    run_backward(steps, micro_batch, pass);  // Each gradient is written to its slot, and complete buckets leave.
    for (Step* step : steps) step->end_micro_batch(micro_batch, pass.has_weight);
    if (!micro_batch.is_last) return;

    for (Step* step : steps) step->sum_over_ranks();
    const DeviceScalar is_finite = check_sums(steps);
    for (Step* step : steps) step->finish(is_finite);
  } catch (...) {
    for (Step* step : steps) step->discard();
    throw;
  }
}

Step::Step(const std::shared_ptr<const ModuleAccess>& module, const DataParallelOptions& options, StepParts parts,
           StepTerms terms)
    : options_(options),
      terms_(std::move(terms)),
      parts_(std::move(parts)),
      bindings_(module, memory()),
      collector_(memory(), *parts_.writer, *this),
      replicas_(memory(), *module),
      claims_(memory().slots.size()) {
  discard();
}

void Step::check_ready(const MicroBatch& micro_batch, bool has_stray_leaf) {
  sum_->check(!micro_batch.weight.is(0), micro_batch.is_last);
  bindings_.check(has_stray_leaf);
  if (awaits_use_ && !gradients().is_edited(/*were_attached=*/stage_ == Stage::Whole)) {
    fail(
        "the gradients of the last backward() have not been cleared, and cannot be added to. Call zero_grad() between "
        "steps. To add up several losses in one step, call accumulate() for all but the last");
  }
}

void Step::begin_micro_batch(const MicroBatch& micro_batch, Pass& pass) {
  await_parameters();
  if (is_accumulating()) {
    // An optimizer's `zero_grad` in the middle of a step goes past us, and must also drop the weight counted so far.
    parts_.gradients->discard_cleared();
    if (had_gradients_ && gradients().gradient_count() == 0) discard();
  } else {
    discard();
    scale_.count_in(terms_.unit_of_sums(pass.weighting.factor));
  }
  const bool is_first = std::exchange(stage_, Stage::Accumulating) == Stage::Empty;
  needs_whole_ = has_unclaimed_parameter();
  sum_ = (needs_whole_ && parts_.whole_sum ? parts_.whole_sum : parts_.sum).get();
  const Weighting weighting = scale_.weigh(pass.weighting, is_first && micro_batch.is_last && terms_.is_alone);
  auto [on_arrival, departure, takes_all] = sum_->begin_micro_batch({weighting, is_first, micro_batch.is_last});
  sum_takes_all_ = takes_all;
  if (departure == Departure::InOrder && !(pass.allows_overlap && terms_.overlaps))
    departure = Departure::AfterBackward;
  gradients().detach();  // Autograd would add to the bucket without the weight.
  collector_.begin_backward(on_arrival, departure, pass.trained);
}

void Step::run_backward(const std::vector<Step*>& steps, const MicroBatch& micro_batch, const Pass& pass) {
  const at::Tensor& loss = micro_batch.mean_loss;
  if (pass.weighting.counts.is(0) || !loss.requires_grad() || pass.trained.empty()) return;
  for (const at::Tensor& leaf : pass.stray_leaves) steps.front()->leave_out(leaf);
  for (Step* step : steps) step->collector_.expect(pass.graph);
  const BackwardOnThisThread here;
  const UnweightedBackward unweighted(pass.has_collectives ? nullptr : &micro_batch.weight);
  const DeviceScalar seed = steps.front()->loss_factor() * pass.share;
  loss.backward(seed.tensor(loss.device(), loss.scalar_type()).expand(loss.sizes()), micro_batch.retains_graph, false,
                pass.trained);
}

void Step::on_bucket_complete(size_t bucket) {
  parts_.gradients->zero_unused(bucket);
  const bool has_work_to_overlap = collector_.is_in_backward() && bucket + 1 < memory().buckets.size();
  sum_->reduce(bucket, /*in_background=*/has_work_to_overlap && terms_.overlaps && !terms_.is_alone);
}

void Step::end_micro_batch(const MicroBatch& micro_batch, const DeviceScalar& has_weight) {
  const c10::NoGradGuard no_grad;
  StepTotals totals;
  if (!has_weight.is(0))
    totals = {micro_batch.weight, (math().scalar_of(micro_batch.mean_loss) * micro_batch.weight).where(has_weight, 0)};
  collector_.end_backward(/*completes_all=*/sum_takes_all_);
  sum_->end_micro_batch(totals);
  gradients().attach();
  parts_.gradients->note_versions();
  had_gradients_ = gradients().gradient_count() > 0;
  totals_.add(totals);
}

void Step::sum_over_ranks() {
  const c10::NoGradGuard no_grad;
  // How many ranks used each parameter, and how many have edited one.
  std::vector<double> counts;
  counts.reserve(claims_.size() + 1);
  for (size_t slot = 0; slot < claims_.size(); ++slot) counts.push_back(gradients().has_gradient(slot) ? 1 : 0);
  counts.push_back(replicas_.take_edits() ? 1 : 0);
  const StepTotals totals = sum_->finish(totals_, counts);
  if (needs_whole_ && !parts_.whole_sum) parts_.gradients->all_gather("the end of backward");
  for (size_t slot = 0; slot < claims_.size(); ++slot) parts_.gradients->set_has_gradient(slot, counts[slot] > 0);
  parts_.parameters->check_edits(replicas_, static_cast<int>(counts.back()));

  scale_.close(totals, loss_factor());
  stage_ = needs_whole_ ? Stage::Whole : Stage::Sharded;
  gradients().detach();
}

/// Returns whether the gradients are finite: an overflow in any model skips the step of all.
DeviceScalar Step::check_sums(const std::vector<Step*>& steps) {
  const auto is_in_vain = [](const Step* step) {
    return step->gradients().gradient_count() == 0 && step->scale_.applies().value() != 0;
  };
  if (std::ranges::all_of(steps, is_in_vain)) {
    fail(
        "on no rank does the loss depend on a trainable parameter of this model. Look for a NoGradGuard, a detach() "
        "or the wrong model");
  }
  DeviceScalar is_finite = 1;
  if (const auto scaler = steps.front()->loss_scale.lock()) {
    for (Step* step : steps) is_finite = is_finite * step->sum_of_squares().is_finite();
    scaler->update(is_finite);
  }
  return is_finite;
}

void Step::finish(const DeviceScalar& is_finite) {
  scale_.skip_unless(is_finite);
  if (scale_.applies().is_known()) discard_if_skipped();
  if (stage_ == Stage::Whole) expose_gradients();
  parts_.gradients->note_versions();
  awaits_use_ = gradients().gradient_count() > 0;
}

void Step::discard() {
  sum_->abandon();
  collector_.reset();
  for (size_t slot = 0; slot < claims_.size(); ++slot) discard(slot);
  parts_.gradients->release_if_empty();
  scale_.reset();
  totals_ = {};
  stage_ = Stage::Empty;
}

void Step::discard(size_t slot) {
  parts_.gradients->discard(slot);
  claims_[slot].is_applied = false;
  awaits_use_ = false;
}

/// For a trainable tensor of no wrapped model. Rank 0 warns once, and no optimizer can then pass over it.
void Step::leave_out(const at::Tensor& leaf) {
  refuse_missing_gradient(leaf);
  if (world().rank() != 0 || std::exchange(has_warned_of_stray_leaf_, true)) return;
  log::warning("the loss depends on a tensor outside the model, of ", describe(leaf),
               ", which requires a gradient and gets none from backward(). If it is to be trained, register it as a "
               "parameter of the model");
}

bool Step::has_unclaimed_parameter() const {
  for (size_t slot = 0; slot < claims_.size(); ++slot) {
    if (!claims_[slot].is_claimed && memory().slots[slot].parameter.requires_grad()) return true;
  }
  return false;
}

DeviceScalar Step::loss_factor() const {
  const auto scaler = loss_scale.lock();
  return scaler ? scaler->factor() : 1;
}

}  // namespace lockstep::detail
