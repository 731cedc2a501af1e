#include <lockstep/engine/packing_trial.h>

#include <algorithm>
#include <array>
#include <numeric>

#include <ATen/ops/full_like.h>
#include <c10/core/GradMode.h>

#include <lockstep/core/autocast.h>
#include <lockstep/core/generators.h>
#include <lockstep/engine/supervised.h>
#include <lockstep/formats/weights.h>

namespace lockstep::detail {
namespace {

/// Of each of the trial's three samples. The middle one is watched.
constexpr int64_t kTrialLength = 5;

// A loss rounds by so much in any model. Where tokens are routed to experts, neighbours change the rounding further.
constexpr double kRoundingOfLoss = 5e-7;
constexpr double kMostRounding = 1e-5;
constexpr double kMostRoundingIn16Bits = 2e-3;

/// Other values, which are tokens or classes too if these were.
at::Tensor other_than(const at::Tensor& values) {
  const at::Tensor wide = values.to(at::kDouble);
  return wide.sub(1).where(wide.gt(1), wide.eq(0).to(at::kDouble)).to(values.scalar_type());
}

/// The start of the batch's longest sample, three times, with one target throughout.
Batch trial_row(Batch batch, bool changes_neighbours, bool changes_middle, at::Device device) {
  std::vector<int64_t>& lengths = batch.packing.value().lengths;
  if (lengths.empty()) return batch.to(device);
  const auto longest = std::ranges::max_element(lengths);
  const int64_t start = std::accumulate(lengths.begin(), longest, int64_t{0});
  const int64_t length = std::min(*longest, kTrialLength);
  lengths.assign(3, length);

  if (at::Tensor& targets = batch.targets; targets.defined())
    targets = at::full_like(targets, 0).maximum(targets.max());
  at::Tensor tokens;
  for_each_tensor(batch, [&](at::Tensor& tensor) {
    if (tensor.dim() < 2) return;
    tensor = tensor.narrow(1, start, length).repeat_interleave(3, /*dim=*/0).flatten(0, 1).unsqueeze(0);
    if (!tokens.defined() && &tensor != &batch.targets) tokens = tensor;
  });

  const auto change = [](const at::Tensor& part) { part.copy_(other_than(part)); };
  if (changes_neighbours) {
    change(tokens.narrow(1, 0, length));
    change(tokens.narrow(1, 2 * length, length));
  }
  // A first target would be asked of the sample before, if the model shifts them.
  if (changes_middle && batch.targets.defined()) change(batch.targets.slice(1, length + 1, 2 * length));
  if (changes_middle && !batch.targets.defined()) change(tokens.narrow(1, length, length));
  return batch.to(device);
}

/// What an output says of the middle sample, or nothing if its shape does not show that.
at::Tensor middle_of(const at::Tensor& output, int64_t length) {
  const at::IntArrayRef sizes = output.sizes();
  if (std::ranges::count(sizes, 3 * length) == 1)
    return output.narrow(std::ranges::find(sizes, 3 * length) - sizes.begin(), length, length);
  return output.dim() > 0 && sizes[0] == 3 ? output[1] : at::Tensor();
}

double relative_change(const at::Tensor& one, const at::Tensor& other, const at::Tensor& scale) {
  if (!one.defined() || !other.defined() || one.numel() == 0) return 0;
  const auto largest = [](const at::Tensor& values) { return values.nan_to_num(0, 0, 0).abs().max().item<double>(); };
  const double change = largest(one.to(at::kDouble).sub(other));
  return change > 0 ? change / largest(scale.to(at::kDouble)) : 0;
}

/// Puts a model's buffers back as they are now.
class BufferCopies {
 public:
  explicit BufferCopies(const DataParallelBase& model) {
    for (const NamedTensor& buffer : model.named_buffers()) {
      const at::Tensor values = distinct_elements(buffer.tensor, buffer.tensor);
      copies_.emplace_back(values, values.clone());
    }
  }

  void restore() const {
    for (const auto& [buffer, copy] : copies_) {
      if (buffer.sizes() == copy.sizes() && !buffer.equal(copy)) buffer.copy_(copy);
    }
  }

 private:
  std::vector<std::pair<at::Tensor, at::Tensor>> copies_;
};

}  // namespace

void PackingTrial::check(const MicroBatch<StepResult>& piece) {
  if (!piece.packed) return;
  check(*piece.packed, [&](const Batch& batch) {
    const StepResult result = piece.run_on(batch);
    if (!result.loss || !result.loss->mean.defined()) return Seen{result.predictions};
    const at::Tensor& mean = result.loss->mean;
    return Seen{result.predictions, mean.to(at::kDouble).mul(result.loss->weight.value_or(1).tensor(mean.device()))};
  });
}

void PackingTrial::check(const MicroBatch<TensorTree>& piece) {
  if (piece.packed) check(*piece.packed, [&](const Batch& batch) { return Seen{piece.run_on(batch)}; });
}

void PackingTrial::check(const Batch& batch, const Run& run) {
  const auto& [lengths, tries_model] = batch.packing.value();
  const int64_t length = lengths.empty() ? 0 : std::min(std::ranges::max(lengths), kTrialLength);
  if (!tries_model || (length < 2 && !model_.holds_collectives()) || ++pieces_ < next_trial_) return;

  // Float32 shows a small leak best, so autocast is only for a model that may need it.
  const std::vector<NamedTensor> parameters = model_.named_parameters();
  const auto narrow = std::ranges::count_if(
      parameters, [](const NamedTensor& it) { return at::isReducedFloatingType(it.tensor.scalar_type()); });
  std::optional<Autocast> autocast;
  if (narrow > 0 && precision_ != Precision::Float32) autocast.emplace(model_.world().device(), precision_);
  const bool is_in_16_bits = autocast || (narrow > 0 && narrow == std::ssize(parameters));

  double found = leak(batch, length, run);
  if (model_.holds_collectives())
    found = model_.world().labelled("the trial of packing").all_reduce(found, ReduceOp::Max);
  if (found > (is_in_16_bits ? kMostRoundingIn16Bits : kMostRounding)) {
    fail("packed samples see each other through this model: one's result changed with the tokens of its neighbours. ",
         "Its attention must be masked by the positions, so a model of transformers must be exported with ",
         "position_ids, and without an attention_mask or a cache. One with convolutions or a state along the sequence ",
         "needs PadCollate. If the samples are meant to meet, turn off PackCollate's tries_model");
  }
  // New weights may hide a leak altogether.
  next_trial_ = pieces_ * (found > kRoundingOfLoss ? 4 : 256);
}

double PackingTrial::leak(const Batch& batch, int64_t length, const Run& run) const {
  const at::Device device = model_.world().device();
  const c10::NoGradGuard no_grad;
  const BufferCopies buffers(model_);
  const auto see = [&](bool changes_neighbours, bool changes_middle) {
    const KeepGenerators same_dropout(device);
    Seen seen = run(trial_row(batch, changes_neighbours, changes_middle, device));
    buffers.restore();
    return seen;
  };
  const std::array seen{see(false, false), see(true, false), see(false, true), see(true, true)};
  if (length == 0) return 0;

  // The loss moves with the neighbours in any case, but what a change of the middle adds to it must not.
  const at::Tensor& loss = seen[0].loss;
  double most = loss.defined() ? relative_change(seen[2].loss.sub(loss), seen[3].loss.sub(seen[1].loss), loss) : 0;
  const std::vector<NamedTensor> before = seen[0].outputs.leaves();
  const std::vector<NamedTensor> after = seen[1].outputs.leaves();
  for (size_t place = 0; place < std::min(before.size(), after.size()); ++place) {
    // The worst of many values rounds further than their mean.
    const at::Tensor middle = middle_of(before[place].tensor, length);
    most = std::max(most, relative_change(middle, middle_of(after[place].tensor, length), middle) / 10);
  }
  return most;
}

}  // namespace lockstep::detail
