// What a program and its optimizers do with a step's gradients, once backward has summed them.

#include <c10/core/GradMode.h>

#include <lockstep/core/random.h>
#include <lockstep/distributed/step/step.h>
#include <lockstep/torch_internals/tensors.h>

namespace lockstep::detail {

void Step::prepare_to_read(const char* reader) {
  if (is_accumulating()) {
    fail(reader,
         " was called after accumulate(), before the step's gradients are combined. Pass the last micro-batch to "
         "backward()");
  }
  if (stage_ == Stage::Whole) parts_.gradients->adopt_edits();
}

void Step::make_whole(const char* reader) {
  prepare_to_read(reader);
  if (stage_ != Stage::Sharded) return;
  sum_->complete_shards(reader);
  parts_.gradients->all_gather(reader);
  stage_ = Stage::Whole;
  expose_gradients();
}

/// The gradients were left for Lockstep's optimizers to combine. LibTorch's optimizers and its clipping would pass over
/// an undefined one in silence.
void Step::on_missing_gradient(size_t slot) {
  if (stage_ != Stage::Sharded || claims_[slot].is_applied || !gradients().has_gradient(slot)) return;
  if (NarrowScope::is_active()) {
    fail("the grad() of ", quote(memory().slots[slot].name),
         " was read in code that only some ranks run, but the ranks have yet to combine it. Call the model's "
         "finish_gradients() first, on every rank");
  }
  make_whole("a read of grad()");
}

/// Whether `.grad()` is defined has to be decided on the host.
void Step::expose_gradients() {
  discard_if_skipped();
  parts_.gradients->scale(scale_.factor());
  scale_.note_divided();
  gradients().attach();
}

void Step::discard_if_skipped() {
  scale_.read_back();
  for (size_t slot = 0; scale_.applies().is(0) && slot < claims_.size(); ++slot) discard(slot);
}

/// Of the sums in the buckets.
DeviceScalar Step::sum_of_squares() {
  sum_->complete_shards("the gradient's norm");
  return scale_.counted(math().sum_of_squares());
}

DeviceScalar Step::clip(double max_norm) {
  prepare_to_read("clip_grad_norm()");
  DeviceScalar norm = scale_.clip(sum_of_squares(), max_norm);
  if (stage_ == Stage::Whole) expose_gradients();
  return norm;
}

void Step::claim(std::span<const size_t> slots) {
  for (const size_t slot : slots) {
    if (claims_[slot].is_claimed)
      fail(quote(memory().slots[slot].name), " already belongs to another of Lockstep's optimizers");
  }
  for (const size_t slot : slots) claims_[slot].is_claimed = true;
}

void Step::unclaim(std::span<const size_t> slots) {
  for (const size_t slot : slots) claims_[slot].is_claimed = false;
}

void Step::clear(std::span<const size_t> slots) {
  if (is_accumulating() && !terms_.refusal_to_clear_early.empty()) fail(terms_.refusal_to_clear_early);
  for (const size_t slot : slots) discard(slot);
  parts_.gradients->release_if_empty();
}

void Step::update(std::span<const size_t> slots, ShardUpdate update) {
  const c10::NoGradGuard no_grad;
  awaits_use_ = false;
  for (const size_t slot : slots) claims_[slot].is_applied = true;
  update.fingerprint = derive_seed(update.fingerprint, static_cast<uint64_t>(stage_));
  await_parameters();
  replicas_.excuse([&] {
    // Autograd then refuses a graph that saved the old values. It comes first, so that the replicas are compared if a
    // rule throws half way.
    for (const size_t slot : slots) {
      if (gradients().has_gradient(slot)) mark_written(memory().slots[slot].parameter);
    }
    parts_.updater->update(update, scale_);
  });
}

void Step::take_whole_gradients() {
  make_whole("the optimizer's step()");  // One of Lockstep's optimizers may hold these parameters too.
  awaits_use_ = false;
}

}  // namespace lockstep::detail
