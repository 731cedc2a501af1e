#include <lockstep/handlers/metrics/class_scores.h>

#include <algorithm>
#include <cmath>

#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>

#include <lockstep/core/table.h>
#include <lockstep/core/tensor_text.h>

namespace lockstep {
namespace {

// The rows of the counts.
constexpr int64_t kActual = 0;
constexpr int64_t kPredicted = 1;
constexpr int64_t kHits = 2;

/// The mean along the first dimension, or 0 if nothing has weight. The weights are counts.
at::Tensor weighted_mean(const at::Tensor& values, const at::Tensor& weights) {
  return weights.matmul(values).div(weights.sum().clamp_min(1));
}

}  // namespace

namespace detail {

ClassCounts::Formula ClassCounts::Formula::f_beta(double beta) {
  if (!(beta > 0 && std::isfinite(beta))) fail("an F-score's beta must be more than 0, not ", beta);
  return {1 / (1 + beta * beta), beta * beta / (1 + beta * beta)};
}

at::Tensor ClassCounts::Formula::operator()(const at::Tensor& counts) const {
  const std::vector<at::Tensor> rows = counts.to(at::kDouble).unbind();
  const at::Tensor& hits = rows[kHits];
  const at::Tensor whole =
      hits.add(rows[kPredicted].sub(hits), false_positive).add(rows[kActual].sub(hits), false_negative);
  return hits.div(whole.clamp_min(1));  // Below 1 there are no hits.
}

at::Tensor ClassCounts::count(const Decisions& decisions, int64_t axis) {
  const auto count_by_class = [&](const at::Tensor& labels, const at::Tensor& holds) {
    if (decisions.task == Task::Multilabel) return labels.mul(holds).sum(axis);
    // Unlike `bincount`, it does not wait.
    return labels.new_zeros({decisions.classes}).scatter_add_(0, labels, holds.to(at::kLong));
  };
  return at::stack({count_by_class(decisions.targets, decisions.counted),
                    count_by_class(decisions.guesses, decisions.decided),
                    count_by_class(decisions.targets, decisions.right())});
}

ClassScore::ClassScore(const std::string& kind, Formula formula, const ClassScoreOptions& options,
                       Averaging usual_average)
    : ClassCounts(kind, {options.multilabel, options.threshold, options.ignored_target, options.class_dim}),
      formula_(formula),
      options_(options),
      usual_average_(usual_average) {
  if (options.average == Averaging::Samples && !options.multilabel)
    fail(kind, " can average over samples only with the option 'multilabel'");
}

at::Tensor ClassScore::kept_columns(const at::Tensor& table) const {
  if (!options_.without_class) return table;
  const int64_t left_out = *options_.without_class;
  if (left_out < 0 || left_out >= table.size(1) || table.size(1) == 1)
    fail(name(), " cannot leave out class ", left_out, " of ", table.size(1), ", which count from 0");
  return at::cat({table.slice(1, 0, left_out), table.slice(1, left_out + 1)}, 1);
}

void ClassScore::accumulate(const at::Tensor& predictions, const at::Tensor& targets) {
  Decisions decisions = decide(predictions, targets);
  if (options_.average == Averaging::Samples) {
    for (at::Tensor* table : {&decisions.targets, &decisions.guesses, &decisions.counted, &decisions.decided})
      *table = kept_columns(*table);
    add("sum", formula_(count(decisions, 1)).sum());
    add("count", decisions.counted.any(1).sum());
    return;
  }
  const at::Tensor counts = count(decisions);
  const bool wants_class_one = decisions.task == Task::Binary && !options_.average && !options_.without_class;
  add("counts", wants_class_one ? counts.select(1, 1) : kept_columns(counts));
  add("count", decisions.counted.sum());
}

MetricValue ClassScore::finish(const TensorMap& totals) const {
  const Averaging average = options_.average.value_or(usual_average_);
  if (average == Averaging::Samples) return mean(totals.at("sum"), totals.at("count"));
  require_samples(totals.at("count"));
  const at::Tensor& counts = totals.at("counts");
  if (average == Averaging::Micro) return formula_(counts.sum(1));
  if (average == Averaging::Weighted) return weighted_mean(formula_(counts), counts[kActual]);
  if (average == Averaging::Macro && options_.skip_absent_classes && counts.dim() == 2) {
    return weighted_mean(formula_(counts), counts[kActual].add(counts[kPredicted]).gt(0).to(at::kDouble));
  }
  return average == Averaging::Macro ? formula_(counts).mean() : formula_(counts);
}

}  // namespace detail

void ClassificationReport::accumulate(const at::Tensor& predictions, const at::Tensor& targets) {
  const Decisions decisions = decide(predictions, targets);
  add("counts", count(decisions));
  add("count", decisions.counted.sum());
}

MetricValue ClassificationReport::finish(const TensorMap& totals) const {
  require_samples(totals.at("count"));
  const at::Tensor& counts = totals.at("counts");
  return at::stack({Formula{1, 0}(counts), Formula{0, 1}(counts), f_beta_(counts), counts[kActual]}, 1);
}

std::string ClassificationReport::format(const MetricValue& report, std::vector<std::string> class_names) {
  const at::Tensor table = report.tensor().to(at::kDouble);
  if (table.dim() != 2 || table.size(1) != 4)
    detail::fail("a classification report is [classes, 4], not ", detail::describe(table));
  const int64_t classes = table.size(0);
  if (!class_names.empty() && std::ssize(class_names) != classes)
    detail::fail("the report has ", classes, " classes, but there are ", class_names.size(), " names");
  while (std::ssize(class_names) < classes) class_names.push_back(std::to_string(class_names.size()));

  std::vector<std::vector<std::string>> rows{{"", "precision", "recall", "F-score", "targets"}};
  const auto add_row = [&](const std::string& title, const at::Tensor& scores, const at::Tensor& support) {
    const auto score = [&](int64_t column) { return detail::fixed(scores[column].item<double>(), 4); };
    rows.push_back({title, score(0), score(1), score(2), std::to_string(support.item<int64_t>())});
  };
  const at::Tensor support = table.select(1, 3);
  for (int64_t index = 0; index < classes; ++index) add_row(class_names[index], table[index], support[index]);
  add_row("mean", table.mean(0), support.sum());
  add_row("weighted mean", weighted_mean(table, support), support.sum());
  return detail::format_table(rows);
}

}  // namespace lockstep
