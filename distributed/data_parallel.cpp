#include <lockstep/distributed/data_parallel.h>

#include <cmath>

#include <ATen/ops/full_like.h>
#include <ATen/ops/scalar_tensor.h>

#include <lockstep/core/tensor_text.h>
#include <lockstep/core/weights.h>
#include <lockstep/distributed/parallel/model_check.h>
#include <lockstep/distributed/parallel/reducer.h>

namespace lockstep {

using detail::fail;

namespace {

void check_options(const DataParallelOptions& options) {
  if (options.bucket_bytes < 1) fail("DataParallel's bucket_bytes must be 1 or more, not ", options.bucket_bytes);
  if (!std::isfinite(options.nominal_weight) || options.nominal_weight <= 0) {
    fail("DataParallel's nominal_weight must be more than 0, not ", options.nominal_weight);
  }
}

void check_micro_batch(const at::Tensor& mean_loss, double weight) {
  if (!std::isfinite(weight) || weight < 0) fail("a loss's weight counts samples or tokens, so it cannot be ", weight);
  if (weight > 0 && (!mean_loss.defined() || mean_loss.numel() != 1)) {
    fail("the loss must be one number, the mean over the micro-batch, but it is ", detail::describe(mean_loss));
  }
}

void broadcast_each(const World& world, const std::vector<NamedTensor>& tensors, int root) {
  for (const auto& [name, tensor] : detail::without_repeats(tensors)) {
    world.labelled(name).broadcast(detail::distinct_elements(tensor, tensor), root);
  }
}

}  // namespace

Weight::Weight(at::Tensor count) : tensor_(std::move(count)) {
  if (!tensor_.defined() || tensor_.numel() != 1)
    fail("a loss's weight must be one number, not ", detail::describe(tensor_));
}

double Weight::value() const {
  return tensor_.defined() ? tensor_.item<double>() : number_;
}

at::Tensor Weight::tensor(at::Device device) const {
  if (tensor_.defined() && !tensor_.is_cpu()) return tensor_.detach().reshape({}).to(device, at::kDouble);
  return at::scalar_tensor(value(), at::device(device).dtype(at::kDouble));
}

DataParallelBase::DataParallelBase(World world, std::shared_ptr<detail::ModuleAccess> module,
                                   const DataParallelOptions& options)
    : world_(std::move(world)), module_(std::move(module)) {
  check_options(options);
  detail::check_same_model(world_, *module_, options);
  reducer_ = std::make_shared<detail::Reducer>(world_, module_, options);
  broadcast_weights();
}

void DataParallelBase::accumulate(const at::Tensor& mean_loss, const Weight& weight, const BackwardOptions& options) {
  add_micro_batch(mean_loss, weight.value(), options, false);
}

void DataParallelBase::backward(const at::Tensor& mean_loss, const Weight& weight, const BackwardOptions& options) {
  add_micro_batch(mean_loss, weight.value(), options, true);
}

void DataParallelBase::add_micro_batch(const at::Tensor& mean_loss, double weight, const BackwardOptions& options,
                                       bool last) {
  check_micro_batch(mean_loss, weight);
  const double nominal_weight = reducer_->options().nominal_weight;
  std::vector<detail::Reducer*> reducers{reducer_.get()};
  for (const DataParallelBase& other : options.together_with) {
    if (other.reducer_->options().nominal_weight != nominal_weight)
      fail("models that share a loss need the same nominal_weight");
    if (std::ranges::count(reducers, other.reducer_.get()) == 0) reducers.push_back(other.reducer_.get());
  }
  for (detail::Reducer* reducer : reducers) reducer->check_ready_for_micro_batch();

  try {
    // With several models, the order in which their buckets filled could differ between ranks.
    const bool overlap = last && reducers.size() == 1;
    std::vector<at::Tensor> trained;
    for (detail::Reducer* reducer : reducers) reducer->begin_micro_batch(overlap, trained);
    if (weight > 0 && mean_loss.requires_grad() && !trained.empty()) {
      mean_loss.backward(at::full_like(mean_loss, weight / nominal_weight), options.retain_graph, false, trained);
    }
    for (detail::Reducer* reducer : reducers)
      reducer->end_micro_batch(weight > 0 ? mean_loss.item<double>() : 0, weight);
    if (!last) return;

    bool in_vain = true;
    for (detail::Reducer* reducer : reducers) in_vain = !reducer->close_step() && in_vain;
    if (in_vain) {
      fail(
          "on no rank does the loss depend on a trainable parameter of this model. Look for a NoGradGuard, a detach() "
          "or the wrong model");
    }
  } catch (...) {
    for (detail::Reducer* reducer : reducers) reducer->discard();
    throw;
  }
}

void DataParallelBase::finish_gradients() {
  reducer_->make_whole();
}

at::Tensor DataParallelBase::clip_grad_norm(double max_norm) {
  if (!(max_norm > 0)) fail("clip_grad_norm needs a norm of more than 0, not ", max_norm);
  return at::scalar_tensor(reducer_->clip(max_norm), at::kDouble);
}

void DataParallelBase::zero_grad() {
  reducer_->discard();
}

at::Tensor DataParallelBase::loss() const {
  return at::scalar_tensor(reducer_->mean_loss(), at::kDouble);
}

bool DataParallelBase::is_accumulating() const {
  return reducer_->stage() == detail::Reducer::Stage::Accumulating;
}

void DataParallelBase::train() {
  module_->train(true);
}

void DataParallelBase::eval() {
  sync_buffers();
  module_->train(false);
}

void DataParallelBase::sync_buffers() {
  broadcast_each(world_, module_->buffers(), 0);
}

void DataParallelBase::broadcast_weights(int root) {
  broadcast_each(world_, module_->parameters(), root);
  broadcast_each(world_, module_->buffers(), root);
}

std::vector<at::Tensor> DataParallelBase::parameters() const {
  std::vector<at::Tensor> tensors;
  for (const auto& [name, tensor] : detail::without_repeats(module_->parameters())) tensors.push_back(tensor);
  return tensors;
}

StateDict DataParallelBase::state_dict() const {
  StateDict state({.tensors = weights_of(*this), .metadata = {{"format", "pt"}, {"modes", module_->modes()}}});
  for (const auto& [name, tensor] : module_->parameters()) {
    if (!tensor.requires_grad()) state.set("frozen." + name, "true");
  }
  return state;
}

void DataParallelBase::load_state_dict(const StateDict& state) {
  detail::copy_by_name(weights_of(*this), state.contents().tensors, "the saved model");
  if (!state.contents().metadata.contains("modes")) return;  // Plain weights say nothing of the rest.
  if (const auto modes = state.get<std::string>("modes"); modes.size() == module_->modes().size())
    module_->set_modes(modes);
  for (const detail::Slot& slot : reducer_->memory().slots) {
    slot.parameter.requires_grad_(!state.contents().metadata.contains("frozen." + slot.name));
  }
}

}  // namespace lockstep
