#include <lockstep/jobs/tasks/arrays/loss_file.h>

#include <algorithm>
#include <array>
#include <cmath>

#include <ATen/ops/zeros_like.h>

namespace lockstep::jobs {
namespace {

/// A loss and its gradient by the predictions, both times the weight.
struct LossTotal {
  double loss = 0;
  double weight = 0;
  at::Tensor gradient;
};

LossTotal total_of_shares(const LossFile& function, const at::Tensor& predictions, const Batch& batch,
                          const std::vector<int64_t>& ends) {
  LossTotal total{.gradient = at::zeros_like(predictions, at::kDouble)};
  for (int64_t next = 0; const int64_t end : ends) {
    const int64_t first = std::exchange(next, end);
    if (first == end) continue;
    Batch share = batch;
    share.for_each_tensor([&](at::Tensor& tensor) {
      if (tensor.defined()) tensor = tensor.slice(0, first, end).clone();
    });
    const at::Tensor given = predictions.slice(0, first, end).detach().requires_grad_();
    const WeightedLoss loss = function(given.clone(), share);
    const double weight = loss.weight->value();
    if (weight == 0) continue;
    loss.mean.backward();
    total.loss += weight * loss.mean.item<double>();
    total.weight += weight;
    total.gradient.slice(0, first, end).add_(given.grad(), weight);
  }
  return total;
}

}  // namespace

bool is_name_of_targets(std::string_view name) {
  return std::ranges::count(std::array{"targets", "target", "labels", "label", "y", "y_true"}, name) > 0;
}

LossFile::LossFile(const std::filesystem::path& path)
    : title_("the loss " + quote(path.string())), function_(path), inputs_(function_.inputs()) {
  function_.eval();
  if (inputs_.size() < 2 || (is_name_of_targets(inputs_[0].name) && !is_name_of_targets(inputs_[1].name)))
    throw Error(title_, " must take the predictions first, then the targets, and then any further arrays by name");
  if (!function_.returns_loss())
    throw Error(title_, " must return one number, or a dict with 'loss'. Take the mean over the batch");
  for (const auto& [name, parameter] : function_.named_parameters()) {
    if (!parameter.requires_grad()) continue;
    throw Error(title_, " has the parameter ", quote(name),
                ", which would not be trained. Freeze it, or make the loss ", "a part of the model");
  }
}

WeightedLoss LossFile::operator()(const at::Tensor& predictions, const Batch& batch) const {
  TensorTree arguments = batch.fields.contains(kLossFields) ? batch.fields[kLossFields] : TensorTree();
  arguments.add(inputs_[0].name, predictions.to(inputs_[0].type));
  arguments.add(inputs_[1].name, batch.targets);
  const ExportedModel::Result result = function_.run(arguments);
  return {result.loss, result.loss_weight.defined() ? Weight(result.loss_weight) : Weight(predictions.size(0))};
}

void LossFile::check_shares(const at::Tensor& predictions, const Batch& batch, const std::string& rows) const {
  const int64_t count = predictions.size(0);
  const LossTotal whole = total_of_shares(*this, predictions, batch, {count});
  const LossTotal joined = total_of_shares(*this, predictions, batch, {1, count / 3 + 1, count});
  if (whole.weight == 0 && joined.weight == 0) return;
  const double loss = whole.loss / whole.weight;
  const at::Tensor gradient = whole.gradient.div(whole.weight);
  const auto largest = gradient.abs().max().item<double>();
  if (!std::isfinite(loss + largest))
    throw Error(title_, " or its gradient is not finite on ", rows, ". Mask a NaN before anything is computed from it");

  constexpr double kRounding = 1e-4;
  if (std::abs(joined.loss / joined.weight - loss) <= kRounding * std::max(std::abs(loss), 1.0) &&
      joined.gradient.div(joined.weight).sub(gradient).abs().max().item<double>() <= kRounding * largest) {
    return;
  }
  throw Error(title_, " would depend on how a batch is divided among ranks: on ", rows,
              ", it is not the weighted mean of its values on the shares. It must be a mean over the rows. If that is "
              "over only some elements, return {'loss': total / count, 'loss_weight': count}. A sum, a root of a mean, "
              "or a Dice loss over the whole batch cannot be put together from shares");
}

}  // namespace lockstep::jobs
