#include <lockstep/distributed/parallel/reducer.h>

#include <algorithm>
#include <cmath>

#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>

#include <lockstep/core/log.h>
#include <lockstep/distributed/dispatch.h>
#include <lockstep/distributed/optim/update_kernels.h>
#include <lockstep/distributed/parallel/gradient_norm.h>
#include <lockstep/distributed/parallel/gradient_reads.h>
#include <lockstep/distributed/parallel/model_check.h>

namespace lockstep::detail {
namespace {

namespace autograd = torch::autograd;

std::vector<NamedTensor> trainable_parameters(const ModuleAccess& module) {
  std::vector<NamedTensor> parameters = without_repeats(module.parameters());
  std::erase_if(parameters, [](const NamedTensor& entry) { return !entry.tensor.requires_grad(); });
  for (const auto& [name, tensor] : parameters) {
    if (autograd::impl::post_acc_grad_hooks(tensor) != nullptr) {
      fail(quote(name), " already belongs to another DataParallel. Wrap each parameter once");
    }
  }
  return parameters;
}

}  // namespace

class Reducer::Hook final : public autograd::PostAccumulateGradHook, public GradientLender, public GradientSupplier {
 public:
  Hook(Reducer& reducer, size_t slot) : reducer_(reducer), slot_(slot) {}
  void operator()(const at::Tensor& /*parameter*/) override { reducer_.on_gradient(slot_); }
  void on_missing_gradient() override { reducer_.on_missing_gradient(slot_); }

  at::Tensor lend_for(const at::Tensor& left, const at::Tensor& right) override {
    return reducer_.lend_for(slot_, left, right);
  }

 private:
  Reducer& reducer_;
  size_t slot_;
};

Reducer::Reducer(World world, std::shared_ptr<const ModuleAccess> module, const DataParallelOptions& options)
    : world_(std::move(world)),
      module_(std::move(module)),
      options_(options),
      memory_(world_, trainable_parameters(*module_), options),
      states_(memory_.slots.size()) {
  size_t next_slot = 0;
  for (const auto& [name, tensor] : module_->parameters()) {
    const auto [first, is_first] = binding_of_.try_emplace(tensor.unsafeGetTensorImpl(), bindings_.size());
    std::optional<size_t> slot = is_first ? std::nullopt : bindings_[first->second].slot;
    if (is_first && tensor.requires_grad()) {
      slot = next_slot;
      watch_gradient_reads(tensor);
      autograd::impl::set_post_acc_grad_hooks(tensor, std::make_unique<Hook>(*this, next_slot++));
    }
    bindings_.push_back({tensor, tensor.const_data_ptr(), slot});
  }
  discard();
}

Reducer::~Reducer() {
  traffic_.abandon();
  for (const Slot& slot : memory_.slots) autograd::impl::set_post_acc_grad_hooks(slot.parameter, nullptr);
}

std::optional<size_t> Reducer::slot_of(const at::Tensor& parameter) const {
  const auto found = binding_of_.find(parameter.unsafeGetTensorImpl());
  if (found == binding_of_.end()) fail("the optimizer was given a tensor that is not a parameter of its model");
  return bindings_[found->second].slot;
}

Figure Reducer::figure_of(const at::Tensor& number) const {
  return memory_.generic && number.device() == world_.device()
             ? Figure::pending(number.detach().to(at::kDouble, false, true))
             : number.item<double>();
}

void Reducer::check_bindings() const {
  const std::vector<NamedTensor> parameters = module_->parameters();
  if (parameters.size() != bindings_.size()) {
    fail("the model had ", bindings_.size(), " parameters when DataParallel wrapped it, and now has ",
         parameters.size(), ". Finish building it before wrapping");
  }
  for (size_t i = 0; i < parameters.size(); ++i) {
    const auto& [name, tensor] = parameters[i];
    const Binding& binding = bindings_[i];
    if (!binding.slot && tensor.requires_grad()) {
      fail(quote(name),
           " was frozen when DataParallel wrapped the model, so it cannot be trained. Wrap first, then freeze");
    }
    if (binding.slot && (!tensor.is_same(binding.parameter) || tensor.const_data_ptr() != binding.data)) {
      fail(quote(name),
           " was moved, converted or replaced after DataParallel wrapped the model. Call to() and torch::load "
           "before wrapping; lockstep::load_weights copies in place, and works at any time");
    }
  }
}

bool Reducer::is_attached(size_t slot) const {
  return memory_.slots[slot].parameter.grad().is_same(memory_.slots[slot].gradient);
}

bool Reducer::is_untouched(size_t slot) const {
  return !states_[slot].has_gradient || (memory_.slots[slot].gradient._version() == states_[slot].gradient_version &&
                                         (stage_ != Stage::Whole || is_attached(slot)));
}

void Reducer::note_versions() {
  for (size_t slot = 0; slot < states_.size(); ++slot) {
    states_[slot].gradient_version = memory_.slots[slot].gradient._version();
  }
}

void Reducer::check_ready_for_micro_batch() const {
  check_bindings();
  // Refused on one rank too, which never compresses, so that the mistake shows before the program is scaled up.
  if (options_.compression == Precision::Float16 && options_.nominal_weight == 1 && loss_scale.expired()) {
    fail(
        "gradients are sums over a step's samples, which overflow float16. For that compression, set nominal_weight "
        "near a step's total weight or use a GradScaler. BFloat16 needs neither");
  }
  if (!awaits_use_) return;
  for (size_t slot = 0; slot < states_.size(); ++slot) {
    if (!is_untouched(slot)) return;
  }
  fail(
      "the gradients of the last backward() have not been cleared, and cannot be added to. Call zero_grad() between "
      "steps. To add up several losses in one step, call accumulate() for all but the last");
}

void Reducer::discard(size_t slot) {
  memory_.slots[slot].parameter.mutable_grad().reset();
  states_[slot].has_gradient = states_[slot].is_applied = false;
  awaits_use_ = false;
}

void Reducer::discard() {
  traffic_.abandon();
  for (size_t slot = 0; slot < states_.size(); ++slot) discard(slot);
  stage_ = Stage::Empty;
  leave_backward();
  launched_buckets_ = 0;
  tally_ = {};
  applies_ = 1;
}

/// An optimizer's `zero_grad` in the middle of a step goes past us, and must also drop the weight counted so far.
void Reducer::forget_cleared_gradients() {
  for (size_t slot = 0; slot < states_.size(); ++slot) {
    const at::Tensor& gradient = memory_.slots[slot].gradient;
    const bool zeroed = gradient._version() != states_[slot].gradient_version && !gradient.any().item<bool>();
    if (states_[slot].has_gradient && (!is_attached(slot) || zeroed)) discard(slot);
  }
  if (had_gradients_ && std::ranges::none_of(states_, &SlotState::has_gradient)) discard();
}

/// A step of one micro-batch need not pass over its gradients for their weight. On a lone rank that cancels, and in
/// shared memory it is left to the pass that sums the ranks' gradients.
void Reducer::choose_weighting(const Weighting& weighting, bool is_whole_step) {
  weight_cancels_ = is_whole_step && world_.size() == 1;
  const bool defers = is_whole_step && !weight_cancels_ && destination_ == Stage::Local;
  weighting_ = weight_cancels_ || defers ? Weighting() : weighting;
  factors_.assign(memory_.shared ? world_.size() : 0, 0);
  if (memory_.shared) factors_[world_.rank()] = defers ? weighting.factor.value() : 1;
}

void Reducer::begin_micro_batch(const Pass& pass, std::vector<at::Tensor>& trained) {
  if (stage_ == Stage::Accumulating) {
    forget_cleared_gradients();
  } else {
    discard();
  }
  const bool is_first = std::exchange(stage_, Stage::Accumulating) == Stage::Empty;
  const bool all_claimed = std::ranges::all_of(memory_.slots, [&](const Slot& slot) {
    return !slot.parameter.requires_grad() || is_claimed(&slot - memory_.slots.data());
  });
  destination_ = !all_claimed ? Stage::Whole : memory_.shared ? Stage::Local : Stage::Sharded;
  overlapping_ = pass.overlaps && options_.overlap && destination_ != Stage::Local;
  choose_weighting(pass.weighting, is_first && pass.is_last);

  stream_ = current_stream(world_.device());
  for (size_t slot = 0; slot < states_.size(); ++slot) {
    states_[slot].is_filled = false;
    memory_.slots[slot].parameter.mutable_grad().reset();  // Autograd would add to the bucket without the weight.
  }
  unfilled_slots_.assign(memory_.buckets.size(), 0);
  for (const Slot& slot : memory_.slots) {
    if (!slot.parameter.requires_grad()) continue;
    trained.push_back(slot.parameter);
    ++unfilled_slots_[slot.bucket];
  }
  in_backward_ = true;
}

void Reducer::leave_backward() {
  in_backward_ = false;
  for (SlotState& state : states_) {
    state.loan.recall();
    state.arrived.reset();
  }
}

/// Of the two products in a layer's backward pass, the one without the weight is the weight's gradient. A wrong guess
/// costs only a copy, when the loan is recalled.
at::Tensor Reducer::lend_for(size_t slot, const at::Tensor& left, const at::Tensor& right) {
  const Slot& place = memory_.slots[slot];
  SlotState& state = states_[slot];
  if (!in_backward_ || state.has_gradient || state.loan.is_made() || memory_.generic ||
      place.bucket < launched_buckets_ || place.gradient.dim() != 2 ||
      place.gradient.options().dtype() != left.dtype() || left.is_alias_of(place.parameter) ||
      right.is_alias_of(place.parameter)) {
    return {};
  }
  const int64_t outer = place.gradient.is_contiguous() ? 0 : 1;
  if (place.gradient.size(outer) != left.size(0) || place.gradient.size(1 - outer) != right.size(1)) return {};
  state.is_zero = false;
  return state.loan.lend(place.gradient, left.size(0));
}

/// A step's first gradient is computed in the bucket or copied there, which spares clearing it.
void Reducer::take_gradient(size_t slot, const at::Tensor& gradient) {
  const at::Tensor& place = memory_.slots[slot].gradient;
  SlotState& state = states_[slot];
  if (gradient.const_data_ptr() != place.const_data_ptr() || gradient.strides() != place.strides()) state.loan.recall();
  store_arrival({as_real(gradient), as_real(place), state.has_gradient}, weighting_.factor);
  state.has_gradient = true;
  state.is_zero = false;
}

/// Nested backward passes can give a parameter several.
void Reducer::hold_gradient(size_t slot, const at::Tensor& gradient) {
  at::Tensor& arrived = states_[slot].arrived;
  arrived = arrived.defined() ? arrived.add(gradient) : gradient;
}

void Reducer::store_held_gradients(size_t bucket) {
  std::vector<Arrival> arrivals;
  bool is_fresh = true;
  for (const size_t slot : memory_.buckets[bucket].slots) {
    SlotState& state = states_[slot];
    is_fresh = is_fresh && !state.has_gradient;
    if (!state.arrived.defined()) continue;
    arrivals.push_back(
        {as_real(std::exchange(state.arrived, {})), as_real(memory_.slots[slot].gradient), state.has_gradient});
    state.has_gradient = true;
    state.is_zero = false;
  }
  if (!arrivals.empty()) store_arrivals(memory_.buckets[bucket], arrivals, weighting_, is_fresh);
}

void Reducer::on_gradient(size_t slot) {
  const Slot& place = memory_.slots[slot];
  if (!in_backward_) {
    fail("a plain backward() reached ", quote(place.name),
         ", whose gradient would then differ between ranks. Call "
         "model.backward(loss, weight) instead");
  }
  if (place.bucket < launched_buckets_) {
    fail(quote(place.name),
         " got a second gradient in one backward pass, after its bucket had left. A model that nests backward passes "
         "needs DataParallel's overlap turned off");
  }
  at::Tensor& gradient = place.parameter.mutable_grad();
  check_dense(place, gradient);

  // Autograd works on the stream that the layer's forward used, so the step's own has to follow them all.
  const bool is_elsewhere = current_stream(world_.device()) != stream_;
  const Marker filled = is_elsewhere ? Marker(world_.device()) : Marker();
  const OnStream on_own(stream_.value());
  filled.hold_current_stream();

  if (gradient.defined() && memory_.generic) {
    if (is_elsewhere) note_use(gradient, *stream_);
    hold_gradient(slot, std::exchange(gradient, {}));
  } else if (gradient.defined()) {
    take_gradient(slot, std::exchange(gradient, {}));
  }
  if (!std::exchange(states_[slot].is_filled, true)) --unfilled_slots_[place.bucket];
  if (memory_.generic && unfilled_slots_[place.bucket] == 0) store_held_gradients(place.bucket);
  while (overlapping_ && launched_buckets_ < unfilled_slots_.size() && unfilled_slots_[launched_buckets_] == 0) {
    launch_next_bucket();
  }
}

/// The gradients were left for Lockstep's optimizers to combine. An optimizer of LibTorch's, or a program's own update,
/// reads them in their place, without grad mode and on every rank.
void Reducer::on_missing_gradient(size_t slot) {
  if ((stage_ != Stage::Local && stage_ != Stage::Sharded) || states_[slot].is_applied || !has_gradient(slot)) return;
  if (!c10::GradMode::is_enabled() && !NarrowScope::is_active()) {
    make_whole("a read of grad() under NoGradGuard");
  } else if (!std::exchange(has_told_of_reads_, true) && world_.rank() == 0) {
    log::warning("the grad() of ", quote(memory_.slots[slot].name),
                 " was read, but is undefined, since Lockstep's optimizer combines the gradients in its step. Call "
                 "finish_gradients() first, on every rank. To clip them, use the model's clip_grad_norm()");
  }
}

void Reducer::end_micro_batch(const Tally& tally) {
  for (size_t bucket = 0; memory_.generic && bucket < memory_.buckets.size(); ++bucket) store_held_gradients(bucket);
  attach_gradients();
  leave_backward();
  weighting_ = {};
  tally_.add(tally);
  had_gradients_ = std::ranges::any_of(states_, &SlotState::has_gradient);
  note_versions();
}

void Reducer::launch_next_bucket() {
  const size_t index = launched_buckets_++;
  const Bucket& bucket = memory_.buckets[index];
  for (const size_t slot : bucket.slots) {
    if (!states_[slot].has_gradient && !std::exchange(states_[slot].is_zero, true))
      memory_.slots[slot].gradient.zero_();
  }
  if (destination_ == Stage::Local) return;

  const Operation operation = destination_ == Stage::Whole ? Operation::AllReduce : Operation::ReduceScatter;
  const BucketTraffic::Shipment shipment{bucket, index, operation, options_.compression};
  if (in_backward_ && world_.size() > 1 && launched_buckets_ < memory_.buckets.size()) {
    traffic_.send_in_background(world_, shipment);
  } else {
    BucketTraffic::send_now(world_, shipment);  // There is nothing left to overlap with.
  }
}

/// Combines weights, losses, factors and which parameters were used, and says whether any rank has edited one.
std::pair<Tally, bool> Reducer::agree_on_step() {
  std::vector<double> users;
  users.reserve(states_.size());
  for (const SlotState& state : states_) users.push_back(state.has_gradient ? 1 : 0);
  users.insert(users.end(), factors_.begin(), factors_.end());
  users.push_back(replicas_.take_edits() ? 1 : 0);
  const Tally total = tally_.combine(world_, users, memory_.generic);
  factors_.assign(users.begin() + std::ssize(states_), users.end() - 1);
  for (size_t slot = 0; slot < states_.size(); ++slot) {
    states_[slot].has_gradient = users[slot] > 0;
    if (states_[slot].has_gradient) states_[slot].is_zero = false;
  }
  return {total, users.back() > 0};
}

bool Reducer::close_step(const Figure& loss_factor) {
  const c10::NoGradGuard no_grad;
  while (launched_buckets_ < memory_.buckets.size()) launch_next_bucket();
  const auto [total, has_edits] = agree_on_step();
  traffic_.join();
  replicas_.compare_if_due(world_, has_edits);

  mean_loss_ = total.mean_loss();
  applies_ = has_weight_ = total.weight.is_above(0);
  divisor_ = weight_cancels_ ? loss_factor : total.weight * loss_factor / options_.nominal_weight;
  stage_ = destination_;
  for (const Slot& slot : memory_.slots) slot.parameter.mutable_grad().reset();
  return std::ranges::any_of(states_, &SlotState::has_gradient) || applies_.value() == 0;
}

void Reducer::settle(const Figure& is_finite) {
  applies_ = applies_ * is_finite;
  if (applies_.is_known()) resolve();
  if (stage_ == Stage::Whole) publish();
  note_versions();
  awaits_use_ = std::ranges::any_of(states_, &SlotState::has_gradient);
}

void Reducer::resolve() {
  applies_ = applies_.value();
  for (size_t slot = 0; applies_.is(0) && slot < states_.size(); ++slot) discard(slot);
}

void Reducer::attach_gradients() {
  for (size_t slot = 0; slot < states_.size(); ++slot) {
    if (states_[slot].has_gradient) memory_.slots[slot].parameter.mutable_grad() = memory_.slots[slot].gradient;
  }
}

/// Whether `.grad()` is defined has to be decided on the host.
void Reducer::publish() {
  resolve();
  const Figure factor = scale();
  for (const Bucket& bucket : memory_.buckets) factor.scale(bucket.gradients);
  // A factor of NaN, from clipping a NaN gradient, has also reached the slots that held zeroes.
  for (SlotState& state : states_) state.is_zero = state.is_zero && factor.is_known() && factor.is_finite().is(1);
  divisor_ = 1;
  attach_gradients();
}

void Reducer::prepare_to_read(const char* reader) {
  if (stage_ == Stage::Accumulating) {
    fail(reader,
         " was called after accumulate(), before the step's gradients are combined. Pass the last micro-batch to "
         "backward()");
  }
  const c10::NoGradGuard no_grad;
  for (size_t slot = 0; stage_ == Stage::Whole && slot < states_.size(); ++slot) {
    at::Tensor& gradient = memory_.slots[slot].parameter.mutable_grad();
    states_[slot].has_gradient = gradient.defined();
    if (!gradient.defined() || is_attached(slot)) continue;
    gradient = memory_.slots[slot].gradient.copy_(gradient);
    states_[slot].is_zero = false;
  }
}

void Reducer::make_sharded(const char* reader) {
  if (stage_ != Stage::Local) return;
  const auto reduce_own_parts = [&](Collectives& ranks) {
    for (const Bucket& bucket : memory_.buckets) {
      const Buffer own = bucket.parts.part_of(buffer_of(bucket.gradients), ranks.rank());
      std::vector<const std::byte*> sources;
      sources.reserve(bucket.gradients_by_rank.size());
      for (const std::byte* start : bucket.gradients_by_rank)
        sources.push_back(start + (own.data - buffer_of(bucket.gradients).data));
      if (ranks.size() > 1) sum_into(own, {sources, factors_});
    }
    ranks.barrier();  // No rank may go on to change its gradients while another still reads them.
  };
  Dispatch::pass(world_, {.operation = Operation::ReduceScatter, .label = Label(reader)}, reduce_own_parts);
  stage_ = Stage::Sharded;
}

void Reducer::make_whole(const char* reader) {
  prepare_to_read(reader);
  make_sharded(reader);
  if (stage_ != Stage::Sharded) return;
  const auto gather_parts = [&](Group& group, const Call& call) {
    group.carry(call, {}, [&](TensorCollectives& ranks) {
      for (const Bucket& bucket : memory_.buckets) ranks.all_gather(bucket.gradients, bucket.parts);
    });
  };
  Dispatch::run(world_,
                Plan{Call{.operation = Operation::AllGather, .label = Label(reader)}, gather_parts, world_.device()});
  stage_ = Stage::Whole;
  publish();
}

Figure Reducer::sum_of_squares() {
  make_sharded("the gradient's norm");
  const Figure squares = sum_squared_gradients(world_, memory_, [&](size_t slot) { return has_gradient(slot); });
  return weight_cancels_ ? squares.where(has_weight_, 0) : squares;  // Those of a void step were not dropped.
}

Figure Reducer::clip(double max_norm) {
  prepare_to_read("clip_grad_norm()");
  Figure norm = sum_of_squares().square_root() * scale();
  constexpr double kEpsilon = 1e-6;  // As in torch.nn.utils.clip_grad_norm_.
  divisor_ = divisor_ / (Figure(max_norm) / (norm + kEpsilon)).at_most(1);
  if (stage_ == Stage::Whole) publish();
  return norm;
}

}  // namespace lockstep::detail
