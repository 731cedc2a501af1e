#include <lockstep/engine/forward_pass.h>

#include <algorithm>
#include <set>

#include <c10/core/GradMode.h>

#include <lockstep/core/autocast.h>
#include <lockstep/core/trace.h>
#include <lockstep/distributed/parallel/bit_sum.h>
#include <lockstep/distributed/parallel/model_check.h>
#include <lockstep/distributed/parallel/spot_check.h>
#include <lockstep/formats/weights.h>
#include <lockstep/torch_internals/deferred_tensor.h>
#include <lockstep/torch_internals/tensors.h>

namespace lockstep::detail {
namespace {

bool runs_model(const DataParallelBase& model, int64_t rows, bool has_tensors) {
  if (rows > 0 || !model.holds_collectives()) return rows > 0;
  if (!has_tensors) {
    fail(
        "this rank's data has ended, but its model holds collectives and must run on every batch. Use a DataLoader of "
        "lockstep::Batch, or supply batches of no rows");
  }
  return true;
}

std::vector<NamedTensor> parameters_and_buffers(const DataParallelBase& model) {
  std::vector<NamedTensor> tensors = model.named_parameters();
  std::ranges::move(model.named_buffers(), std::back_inserter(tensors));
  return without_repeats(tensors);
}

/// Which of a model's tensors have changed since this was made. It goes by their versions, and by the values of those
/// that it is told to `read`.
class ChangeWatch {
 public:
  ChangeWatch(const DataParallelBase& model, const std::vector<NamedTensor>& read) : model_(model) {
    for (const NamedTensor& entry : read) read_.insert(entry.name);
    for (const NamedTensor& entry : parameters_and_buffers(model)) marks_[entry.name] = mark_of(entry);
  }

  [[nodiscard]] std::vector<NamedTensor> changed() const {
    std::vector<NamedTensor> tensors = parameters_and_buffers(model_);
    std::erase_if(
        tensors, [&](const NamedTensor& it) { return !marks_.contains(it.name) || marks_.at(it.name) == mark_of(it); });
    return tensors;
  }

 private:
  using Mark = std::pair<int64_t, int64_t>;

  /// An edit through `data()` shows in no version, and nor does a batch norm's.
  [[nodiscard]] Mark mark_of(const NamedTensor& entry) const {
    const auto& [name, tensor] = entry;
    return {tensor.is_inference() ? 0 : version_of(tensor),
            read_.contains(name) && !tensor.requires_grad() ? bit_sum(tensor) : 0};
  }

  const DataParallelBase& model_;
  std::set<std::string> read_;
  std::map<std::string, Mark> marks_;
};

}  // namespace

void ForwardPass::expect(std::shared_ptr<const Division> division, const std::vector<int64_t>& share_sizes) {
  const World& world = model_.world();
  division_ = std::move(division);
  passes_ = 0;
  if (!division_->needs_changes_sent() || model_.holds_collectives()) return;
  // Data may run out unannounced, but a model that only has trainable parameters is spared the question in each step.
  const bool has_state =
      !std::ranges::all_of(parameters_and_buffers(model_), &at::Tensor::requires_grad, &NamedTensor::tensor);
  expects_empty_shares_ = std::ranges::count(share_sizes, 0) > 0;
  may_miss_changes_ =
      world.labelled("whether shares may be empty").all_reduce(has_state || expects_empty_shares_, ReduceOp::Max);
}

void ForwardPass::run(size_t round, int64_t rows, bool has_tensors, const std::function<void()>& forward) {
  const bool runs = runs_model(model_, rows, has_tensors);
  const std::optional<int> sender = may_miss_changes_ && round == 0 ? find_sender(runs) : std::nullopt;
  std::optional<ChangeWatch> watch;
  const bool sends = sender == model_.world().rank();
  const bool checks = runs && is_spot_check_due(++passes_) && has_refusals();
  // Reading a GPU's values makes the host wait, so there only the first check and each hundredth pass's do.
  const bool is_thorough =
      checks && (model_.world().device().is_cpu() || passes_ == 1 || !std::has_single_bit(passes_));
  if (is_thorough || (sends && !has_refusals())) {
    watch.emplace(model_, parameters_and_buffers(model_));
  } else if (sends || checks) {
    watch.emplace(model_, sends ? model_.named_buffers() : std::vector<NamedTensor>());
  }
  if (runs) run_here(forward);
  const std::vector<NamedTensor> changed = watch ? watch->changed() : std::vector<NamedTensor>();
  if (!changed.empty()) check_changes(changed);
  if (sender) send_changes(changed, *sender, runs);
}

std::optional<int> ForwardPass::find_sender(bool runs) const {
  const World ranks = model_.world().labelled("which ranks have rows");
  if (ranks.all_reduce(runs, ReduceOp::Min)) return std::nullopt;
  const int first = ranks.all_reduce(runs ? ranks.rank() : ranks.size(), ReduceOp::Min);
  return first < ranks.size() ? std::optional(first) : std::nullopt;
}

void ForwardPass::run_here(const std::function<void()>& forward) const try {
  const Span span(SpanKind::Compute, "forward");
  std::optional<Autocast> autocast;
  if (precision_ != Precision::Float32) autocast.emplace(model_.world().device(), precision_);
  forward();
  model_.detail_check_files();
} catch (c10::Error& error) {
  add_ways_out(error, model_.world());
  throw;
}

std::string ForwardPass::refusal_to_change(const NamedTensor& parameter) const {
  if (!expects_empty_shares_ || !share_of(parameter.tensor))
    return division_->refusal_to_change(parameter.name, parameter.tensor);
  return concat("the forward pass changes the sharded parameter ", quote(parameter.name),
                ", which needs all ranks, and some batch leaves a rank without rows. Set the DataLoader's drop_last, ",
                "make it a buffer, or change it after the optimizer's step");
}

bool ForwardPass::has_refusals() const {
  return std::ranges::any_of(model_.named_parameters(),
                             [&](const NamedTensor& parameter) { return !refusal_to_change(parameter).empty(); });
}

void ForwardPass::check_changes(const std::vector<NamedTensor>& changed) const {
  const std::vector<NamedTensor> parameters = model_.named_parameters();
  for (const NamedTensor& tensor : changed) {
    if (std::ranges::count(parameters, tensor.name, &NamedTensor::name) == 0) continue;
    if (const std::string refusal = refusal_to_change(tensor); !refusal.empty()) fail(refusal);
  }
}

void ForwardPass::send_changes(const std::vector<NamedTensor>& changed, int sender, bool runs) const {
  const World ranks = model_.world().labelled("what a forward pass has changed");
  Safetensors own;
  for (const auto& [name, tensor] : changed) {
    if (ranks.rank() == sender) own.tensors[name] = distinct_elements(tensor, tensor);
  }
  const std::string bytes = ranks.broadcast(own.tensors.empty() ? "" : EncodedSafetensors(own).bytes(), sender);
  if (runs || bytes.empty()) return;
  const c10::NoGradGuard no_grad;
  const TensorMap sent = decode_safetensors(bytes).tensors;
  for (const auto& [name, tensor] : parameters_and_buffers(model_)) {
    const auto values = sent.find(name);
    const at::Tensor target = distinct_elements(tensor, tensor);
    // One of another shape is a cache, which grows with its own rank's inputs.
    if (values != sent.end() && values->second.sizes() == target.sizes()) target.copy_(values->second);
  }
}

at::Tensor ForwardPass::as_prediction(const at::Tensor& output) const {
  if (!output.defined()) return output;
  const bool widens = precision_ != Precision::Float32 && at::isReducedFloatingType(output.scalar_type());
  return widens ? output.detach().to(at::kFloat) : output.detach();
}

}  // namespace lockstep::detail
