#include <lockstep/handlers/metrics/accuracy.h>

#include <lockstep/core/tensor_text.h>
#include <lockstep/engine/loss.h>

namespace lockstep {
namespace {

/// Where `labels` holds anything but a whole number below `classes`.
at::Tensor is_no_label(const at::Tensor& labels, int64_t classes) {
  return labels.lt(0).logical_or(labels.ge(classes)).logical_or(labels.ne(labels.to(at::kLong)));
}

}  // namespace

void Accuracy::accumulate(const at::Tensor& predictions, const at::Tensor& targets) {
  std::vector<int64_t> without_classes = predictions.sizes().vec();
  const int64_t classes = predictions.dim() > 1 ? predictions.size(1) : 0;
  if (classes > 0) without_classes.erase(without_classes.begin() + 1);
  const bool has_scores = targets.defined() && classes > 1 && targets.sizes() == without_classes;
  const bool is_binary = targets.defined() && classes <= 1 &&
                         (targets.sizes() == without_classes || targets.sizes() == predictions.sizes());
  if (!has_scores && !is_binary) {
    detail::fail(name(), " needs predictions [N, classes, ...] for targets [N, ...], or binary ones [N], but got ",
                 detail::describe(predictions), " and ", detail::describe(targets));
  }

  const at::Tensor labels = targets.to(at::kDouble);
  const at::Tensor counts = labels.ne(kIgnoredTarget);
  at::Tensor invalid = is_no_label(labels, has_scores ? classes : 2);
  at::Tensor right;
  if (has_scores) {
    const auto [best_score, best_class] = predictions.max(1);
    right = best_class.eq(labels).logical_and(best_score.isnan().logical_not());
  } else {
    const at::Tensor guesses = predictions.reshape_as(labels).to(at::kDouble);
    invalid = invalid.logical_or(is_no_label(guesses, 2));
    right = guesses.eq(labels);
  }
  add("right", right.logical_and(counts).sum());
  add("count", counts.sum());
  add(detail::concat("invalid for ", has_scores ? classes : 2, " classes"), invalid.logical_and(counts).sum());
}

MetricValue Accuracy::finish(const TensorMap& totals) const {
  for (const auto& [key, total] : totals) {
    if (key.starts_with("invalid") && total.item<double>() > 0) {
      detail::fail(name(), " saw ", total.item<int64_t>(), " labels that are ", key,
                   ". Labels count from 0, and binary predictions must be 0 or 1");
    }
  }
  return mean(totals.at("right"), totals.at("count"));
}

}  // namespace lockstep
