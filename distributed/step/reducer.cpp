#include <lockstep/distributed/step/reducer.h>

#include <cmath>

#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>

#include <lockstep/core/log.h>
#include <lockstep/core/tensor_text.h>
#include <lockstep/distributed/collectives/dispatch.h>
#include <lockstep/distributed/exact/piece.h>
#include <lockstep/distributed/parallel/model_check.h>
#include <lockstep/distributed/step/gradient_reads.h>

namespace lockstep::detail {
namespace {

std::vector<NamedTensor> trainable_parameters(const ModuleAccess& module) {
  std::vector<NamedTensor> parameters = without_repeats(module.parameters());
  std::erase_if(parameters, [](const NamedTensor& entry) { return !entry.tensor.requires_grad(); });
  for (const auto& [name, tensor] : parameters) {
    if (torch::autograd::impl::post_acc_grad_hooks(tensor) != nullptr) {
      fail(quote(name), " already belongs to another DataParallel. Wrap each parameter once");
    }
  }
  return parameters;
}

/// The largest that is at most `number`, which is above 0.
DeviceScalar power_of_two_within(const DeviceScalar& number, at::Device device) {
  if (number.is_known()) return std::ldexp(1.0, std::ilogb(number.value()));
  return number / DeviceScalar::pending(std::get<0>(number.tensor(device).frexp()).mul(2));
}

}  // namespace

Reducer::Reducer(World world, const std::shared_ptr<const ModuleAccess>& module, const DataParallelOptions& options)
    : world_(std::move(world)),
      options_(options),
      route_(world_, trainable_parameters(*module), options),
      bindings_(module, route_.memory),
      collector_(world_.device(), route_.memory, *route_.writer, *this),
      replicas_(route_.memory, *module),
      claims_(route_.memory.slots.size()) {
  discard();
}

void Reducer::check_ready_for_micro_batch(bool has_stray_leaf) {
  bindings_.check(has_stray_leaf);
  if (awaits_use_ && !gradients().is_edited(/*were_attached=*/stage_ == Stage::Whole)) {
    fail(
        "the gradients of the last backward() have not been cleared, and cannot be added to. Call zero_grad() between "
        "steps. To add up several losses in one step, call accumulate() for all but the last");
  }
}

bool Reducer::is_in_piece() const {
  return world_.exact() && InPiece::current() != nullptr;
}

void Reducer::check_optimizer_may_clear() const {
  if (stage() != Stage::Accumulating || (options().sharding == Sharding::Optimizer && !world().exact())) return;
  fail("an optimizer's zero_grad() cannot clear ", world().exact() ? "exact mode's" : "sharded",
       " gradients between accumulate() and backward(). Call the model's, on every rank");
}

void Reducer::check_fits_exact_mode(bool has_weight, bool is_last) {
  if (!is_in_piece()) {
    if (!world_.exact() || !has_weight) return;
    fail(
        "in exact mode, each loss must be that of one piece. Use supervised_trainer, or call accumulate() within the "
        "for_each of a DataLoader's in_pieces(), and backward({}, 0) after it");
  }
  if (is_last) fail("in exact mode, a piece calls accumulate(). End the step with backward({}, 0), after all pieces");
  if (InPiece::current()->group != &Dispatch::group(world_))
    fail("in exact mode, a model and its DataLoader need the same World");
  if (std::exchange(latest_piece_, InPiece::count()) == InPiece::count())
    fail("in exact mode, a piece calls a model's accumulate() only once. Add up its losses first");
}

void Reducer::leave_out(const at::Tensor& leaf) {
  refuse_missing_gradient(leaf);
  if (world_.rank() != 0 || std::exchange(has_warned_of_stray_leaf_, true)) return;
  log::warning("the loss depends on a tensor outside the model, of ", describe(leaf),
               ", which requires a gradient and gets none from backward(). If it is to be trained, register it as a "
               "parameter of the model");
}

void Reducer::discard(size_t slot) {
  route_.gradients.discard(slot);
  claims_[slot].is_applied = false;
  awaits_use_ = false;
}

void Reducer::discard() {
  route_.exchange->abandon();
  collector_.reset();
  for (size_t slot = 0; slot < claims_.size(); ++slot) discard(slot);
  release_memory();
  scale_.reset();
  totals_ = {};
  stage_ = Stage::Empty;
}

/// An optimizer's `zero_grad` in the middle of a step goes past us, and must also drop the weight counted so far.
void Reducer::forget_cleared_gradients() {
  route_.gradients.discard_cleared();
  if (had_gradients_ && gradients().gradient_count() == 0) discard();
}

Reach Reducer::reach_needed() const {
  for (size_t slot = 0; slot < claims_.size(); ++slot) {
    if (!is_claimed(slot) && memory().slots[slot].parameter.requires_grad()) return Reach::EveryRank;
  }
  return Reach::Shards;
}

/// Sums over a step's samples would overflow float16. They are then counted in the weight of the ranks' first
/// micro-batches, or of exact mode's first piece, which is the same on any rank count. A power of two rounds nothing.
DeviceScalar Reducer::unit_of_sums(const DeviceScalar& first_weight) const {
  const bool sums_in_float16 =
      options_.compression == Precision::Float16 || std::ranges::count(memory().buckets, at::kHalf, &Bucket::type) > 0;
  if (!sums_in_float16 || options_.nominal_weight != 1) return options_.nominal_weight;
  const DeviceScalar total = sum_over_ranks(world_, world_.exact() && world_.rank() > 0 ? 0 : first_weight);
  return power_of_two_within(total.where(total.is_above(0), 1), world_.device());
}

void Reducer::begin_micro_batch(const MicroBatch& micro_batch, std::vector<at::Tensor>& trained) {
  await_parameters();
  const bool starts_step = stage_ != Stage::Accumulating;
  starts_step ? discard() : forget_cleared_gradients();
  const bool is_whole_step = std::exchange(stage_, Stage::Accumulating) == Stage::Empty && micro_batch.is_last;
  if (starts_step) scale_.count_in(unit_of_sums(micro_batch.weighting.factor));
  reach_ = reach_needed();
  const Weighting weighting = scale_.weigh(micro_batch.weighting, is_whole_step && world_.size() == 1);
  auto [on_arrival, departure] = route_.exchange->begin_micro_batch(weighting, reach_, is_whole_step);
  gradients().detach();  // Autograd would add to the bucket without the weight.
  if (departure == Departure::InOrder && !(micro_batch.overlaps && options_.overlap)) departure = Departure::AfterStep;
  collector_.begin_backward(on_arrival, departure, trained);
}

void Reducer::on_bucket_complete(size_t bucket) {
  route_.gradients.zero_unused(bucket);
  const bool has_work_to_overlap =
      options_.overlap && collector_.is_in_backward() && bucket + 1 < memory().buckets.size();
  route_.exchange->reduce(bucket, reach_, /*in_background=*/has_work_to_overlap && world_.size() > 1);
}

void Reducer::end_micro_batch(const StepTotals& totals) {
  collector_.end_backward();
  if (is_in_piece()) {
    const c10::NoGradGuard no_grad;
    collector_.complete_remaining_buckets();
    collector_.reset();
    route_.exchange->end_piece(totals);
  }
  gradients().attach();
  route_.gradients.note_versions();
  had_gradients_ = gradients().gradient_count() > 0;
  totals_.add(totals);
}

bool Reducer::reduce_step(const DeviceScalar& loss_factor) {
  const c10::NoGradGuard no_grad;
  if (!world_.exact()) collector_.complete_remaining_buckets();

  // How many ranks used each parameter, and how many have edited one.
  std::vector<double> counts;
  counts.reserve(claims_.size() + 1);
  for (size_t slot = 0; slot < claims_.size(); ++slot) counts.push_back(gradients().has_gradient(slot) ? 1 : 0);
  counts.push_back(replicas_.take_edits() ? 1 : 0);
  const StepTotals totals = route_.exchange->finish_reductions(totals_, reach_, counts);
  for (size_t slot = 0; slot < claims_.size(); ++slot) route_.gradients.set_has_gradient(slot, counts[slot] > 0);
  if (!memory().parameter_shards) replicas_.compare_if_due(world_, static_cast<int>(counts.back()));

  scale_.close(totals, loss_factor);
  stage_ = reach_ == Reach::Shards ? Stage::Sharded : Stage::Whole;
  gradients().detach();
  return gradients().gradient_count() > 0 || scale_.applies().value() == 0;
}

void Reducer::finish_step(const DeviceScalar& is_finite) {
  scale_.skip_unless(is_finite);
  if (scale_.applies().is_known()) discard_if_skipped();
  if (stage_ == Stage::Whole) expose_gradients();
  route_.gradients.note_versions();
  awaits_use_ = gradients().gradient_count() > 0;
}

void Reducer::discard_if_skipped() {
  scale_.read_back();
  for (size_t slot = 0; scale_.applies().is(0) && slot < claims_.size(); ++slot) discard(slot);
}

/// Whether `.grad()` is defined has to be decided on the host.
void Reducer::expose_gradients() {
  discard_if_skipped();
  route_.gradients.scale(scale_.factor());
  scale_.note_divided();
  gradients().attach();
}

/// The gradients were left for Lockstep's optimizers to combine. LibTorch's optimizers and its clipping would pass over
/// an undefined one in silence.
void Reducer::on_missing_gradient(size_t slot) {
  if (stage_ != Stage::Sharded || claims_[slot].is_applied || !gradients().has_gradient(slot)) return;
  if (NarrowScope::is_active()) {
    fail("the grad() of ", quote(memory().slots[slot].name),
         " was read in code that only some ranks run, but the ranks have yet to combine it. Call the model's "
         "finish_gradients() first, on every rank");
  }
  make_whole("a read of grad()");
}

void Reducer::prepare_to_read(const char* reader) {
  if (stage_ == Stage::Accumulating) {
    fail(reader,
         " was called after accumulate(), before the step's gradients are combined. Pass the last micro-batch to "
         "backward()");
  }
  if (stage_ != Stage::Empty) route_.gradients.acquire_shards();
  if (stage_ == Stage::Whole) route_.gradients.adopt_edits();
}

void Reducer::make_whole(const char* reader) {
  prepare_to_read(reader);
  if (stage_ != Stage::Sharded) return;
  route_.exchange->all_gather_gradients(reader);
  stage_ = Stage::Whole;
  expose_gradients();
}

DeviceScalar Reducer::sum_of_squares() {
  route_.exchange->complete_shards("the gradient's norm");
  return scale_.counted(math().sum_of_squares());
}

DeviceScalar Reducer::clip(double max_norm) {
  prepare_to_read("clip_grad_norm()");
  DeviceScalar norm = scale_.clip(sum_of_squares(), max_norm);
  if (stage_ == Stage::Whole) expose_gradients();
  return norm;
}

void Reducer::update_shards(const ShardUpdate& update) {
  const c10::NoGradGuard no_grad;
  await_parameters();
  replicas_.excuse([&] {
    // Autograd then refuses a graph that saved the old values. It comes first, so that the replicas are compared if a
    // rule throws half way.
    for (const size_t slot : update.slots()) memory().slots[slot].parameter.unsafeGetTensorImpl()->bump_version();
    route_.exchange->update(update, scale_);
  });
}

}  // namespace lockstep::detail
