#include <lockstep/distributed/data_parallel.h>

#include <cmath>
#include <limits>

#include <ATen/ops/_assert_async.h>
#include <ATen/ops/scalar_tensor.h>

#include <lockstep/core/tensor_text.h>
#include <lockstep/distributed/parallel/batch_norm.h>
#include <lockstep/distributed/parallel/buffers.h>
#include <lockstep/distributed/parallel/fingerprint.h>
#include <lockstep/distributed/parallel/model_check.h>
#include <lockstep/distributed/step/make_step.h>
#include <lockstep/formats/checkpoint_parts.h>
#include <lockstep/formats/mapped_weights.h>
#include <lockstep/formats/weights.h>
#include <lockstep/torch_internals/deferred_tensor.h>

namespace lockstep {

using detail::DeviceScalar;
using detail::fail;
using detail::Step;

namespace {

void check_options(const DataParallelOptions& options) {
  if (options.bucket_bytes < 1) fail("DataParallel's bucket_bytes must be 1 or more, not ", options.bucket_bytes);
  if (!std::isfinite(options.nominal_weight) || options.nominal_weight <= 0) {
    fail("DataParallel's nominal_weight must be more than 0, not ", options.nominal_weight);
  }
  if (options.compare_replicas_every.value_or(1) < 1)
    fail("DataParallel's compare_replicas_every must be 1 or more, not ", options.compare_replicas_every.value_or(1));
}

void check_micro_batch(const at::Tensor& mean_loss, const DeviceScalar& weight, at::Device device) {
  if (weight.is_known() && !(std::isfinite(weight.value()) && weight.value() >= 0)) {
    fail("a loss's weight counts samples or tokens, so it cannot be ", weight.value());
  }
  if (!weight.is(0) && (!mean_loss.defined() || mean_loss.numel() != 1)) {
    fail("the loss must be one number, the mean over the micro-batch, but it is ", detail::describe(mean_loss));
  }
  if (weight.is_known()) return;
  const at::Tensor pending = weight.tensor(device);
  at::_assert_async(pending.clamp(0, std::numeric_limits<double>::max()).eq(pending),
                    "a loss's weight counts samples or tokens, so it cannot be negative, infinite or NaN");
}

/// `own` and those that share its loss, each once.
std::vector<const DataParallelBase*> models_for(const DataParallelBase& own, const BackwardOptions& options) {
  std::vector models{&own};
  for (const DataParallelBase& other : options.together_with) {
    if (other.detail_step()->loss_scale.lock() != own.detail_step()->loss_scale.lock()) {
      fail("models that share a loss need the same GradScaler. Call its add_model()");
    }
    if (std::ranges::count(models, other.detail_step(), &DataParallelBase::detail_step) == 0) models.push_back(&other);
  }
  return models;
}

void broadcast_each(const World& world, const std::vector<NamedTensor>& tensors, int root) {
  for (const auto& [name, tensor] : detail::without_repeats(tensors)) {
    if (!detail::share_of(tensor)) world.labelled(name).broadcast(detail::distinct_elements(tensor, tensor), root);
  }
}

/// Without those that every rank has untouched in a file, with one checksum. Sending would give each its own copy.
std::vector<NamedTensor> that_may_differ(const World& world, const std::vector<NamedTensor>& parameters) {
  std::vector<std::string> own;
  for (const auto& [name, tensor] : parameters) {
    const detail::Origin* const origin = detail::untouched_origin(tensor);
    own.push_back(origin != nullptr ? std::to_string(origin->crc32()) : "unknown");
  }
  for (const std::string& text : world.labelled("the frozen weights' checksums").all_gather(detail::join(own, " "))) {
    const std::vector<std::string> other = detail::split(text, ' ');
    for (size_t place = 0; place < own.size(); ++place) {
      if (place >= other.size() || other[place] != own[place]) own[place] = "unknown";
    }
  }
  std::vector<NamedTensor> rest;
  for (size_t place = 0; place < own.size(); ++place) {
    if (own[place] == "unknown") rest.push_back(parameters[place]);
  }
  return rest;
}

}  // namespace

void detail::add_ways_out(c10::Error& error, const World& world) {
  if (!error.context().empty() || error.msg().find("more than 1 value per channel") == std::string::npos) return;
  error.add_context(concat("Batch norm was given a single row: rank ", world.rank(), "'s share of a batch that ",
                           world.size(), world.size() == 1 ? " rank has" : " ranks divide",
                           ". Set the DataLoader's drop_last, choose a batch size that leaves each rank 2 rows or "
                           "more, or use lockstep::SyncBatchNorm"));
}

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
  DataParallelOptions effective = options;
  const std::vector<detail::BatchNormHook*> hooks = module_->batch_norm_hooks();
  for (detail::BatchNormHook* hook : hooks) {
    hook->set_batch_norm([world = world_](const at::Tensor& input, const auto& state, double momentum, double eps) {
      return detail::sync_batch_norm(world, input, state, /*training=*/true, momentum, eps);
    });
  }
  effective.holds_collectives = options.holds_collectives || module_->holds_collectives() || !hooks.empty();
  const detail::MappedFiles files(module_->parameters());  // Uploading or sharding a weight ends its mapping.
  step_ = detail::make_step(world_, module_, effective);
  for (const auto& [name, tensor] : step_->frozen()) {
    detail::allow_mapping(tensor, world_.exact() ? detail::kUsualAlignment : tensor.element_size());
    detail::map_if_unchanged(tensor);
  }
  broadcast_weights();
  files.check();
}

void DataParallelBase::detail_check_files() const {
  if (!module_->checks_own_files()) detail::MappedFiles(step_->frozen()).check();
}

void DataParallelBase::accumulate(const at::Tensor& mean_loss, const Weight& weight, const BackwardOptions& options) {
  add_micro_batch(mean_loss, weight, options, false);
}

void DataParallelBase::backward(const at::Tensor& mean_loss, const Weight& weight, const BackwardOptions& options) {
  add_micro_batch(mean_loss, weight, options, true);
}

void DataParallelBase::add_micro_batch(const at::Tensor& mean_loss, const Weight& count, const BackwardOptions& options,
                                       bool last) {
  const bool is_pending = count.tensor_.defined() && mean_loss.defined();
  const DeviceScalar weight = is_pending ? step_->math().scalar_of(count.tensor_) : count.value();
  check_micro_batch(mean_loss, weight, world_.device());
  const std::vector<const DataParallelBase*> models = models_for(*this, options);
  std::vector<Step*> steps(models.size());
  std::ranges::transform(models, steps.begin(), [](const DataParallelBase* model) { return model->step_.get(); });
  Step::add(steps, {mean_loss, weight, last, options.retain_graph});
  if (!last) return;
  for (const DataParallelBase* model : models) {
    detail::MappedFiles(model->step_->frozen()).check();  // Backward has read them too.
    const std::optional<int64_t> period = model->step_->options().compare_replicas_every;
    if (period && ++model->step_->closed_steps % *period == 0) model->compare_replicas();
  }
}

void DataParallelBase::finish_gradients() {
  step_->make_whole("finish_gradients()");
}

at::Tensor DataParallelBase::clip_grad_norm(double max_norm) {
  if (!(max_norm > 0)) fail("clip_grad_norm needs a norm of more than 0, not ", max_norm);
  return step_->clip(max_norm).tensor(world_.device());
}

void DataParallelBase::await_parameters() const {
  step_->await_parameters();
}

void DataParallelBase::zero_grad() {
  step_->discard();
}

at::Tensor DataParallelBase::loss() const {
  return step_->scale().mean_loss().tensor(world_.device());
}

bool DataParallelBase::holds_collectives() const {
  return step_->options().holds_collectives;
}

bool DataParallelBase::is_accumulating() const {
  return step_->is_accumulating();
}

void DataParallelBase::train() {
  module_->train(true);
}

void DataParallelBase::eval() {
  sync_buffers();
  module_->train(false);
}

void DataParallelBase::sync_buffers() {
  broadcast_each(world_, detail::common_buffers(world_, *module_), 0);
}

void DataParallelBase::broadcast_weights(int root) {
  const std::vector<NamedTensor> parameters = that_may_differ(world_, module_->parameters());
  broadcast_each(world_, parameters, root);
  for (const auto& [name, tensor] : parameters) detail::map_if_unchanged(tensor);
  broadcast_each(world_, detail::common_buffers(world_, *module_), root);
}

std::string DataParallelBase::fingerprint() const {
  await_parameters();
  return world_.labelled("the weights' fingerprint")
      .broadcast(world_.rank() == 0 ? detail::fingerprint_of(weights_of(*this)) : "");
}

void DataParallelBase::compare_replicas() const {
  await_parameters();
  detail::compare_fingerprints(world_, detail::without_repeats(module_->parameters()));
}

std::vector<at::Tensor> DataParallelBase::parameters() const {
  std::vector<at::Tensor> tensors;
  for (const auto& [name, tensor] : detail::without_repeats(module_->parameters())) tensors.push_back(tensor);
  return tensors;
}

StateDict DataParallelBase::state_dict() const {
  await_parameters();
  StateDict state(
      {.tensors = detail::all_weights_of(*this), .metadata = {{"format", "pt"}, {"modes", module_->modes()}}});
  for (const auto& [name, tensor] : module_->parameters()) {
    if (!tensor.requires_grad()) state.set("frozen." + name, "true");
  }
  for (const std::string& name : non_persistent_buffers()) {
    if (state.contents().tensors.contains(name)) state.set(detail::kNonPersistentMark + name, "true");
  }
  return state;
}

void DataParallelBase::load_state_dict(const StateDict& state) {
  await_parameters();
  detail::load_growing_buffers(*module_, detail::all_weights_of(*this), state.contents().tensors);
  if (!state.contents().metadata.contains("modes")) return;  // Plain weights say nothing of the rest.
  if (const auto modes = state.get<std::string>("modes"); modes.size() == module_->modes().size())
    module_->set_modes(modes);
  for (const detail::Slot& slot : step_->memory().slots) {
    slot.parameter.requires_grad_(!state.contents().metadata.contains("frozen." + slot.name));
  }
}

GatheredParameters::GatheredParameters(const std::vector<at::Tensor>& parameters) {
  const auto held = std::make_shared<detail::HeldStorages>();
  for (const at::Tensor& parameter : parameters) held->add(parameter);
  held_ = held;
}

}  // namespace lockstep
