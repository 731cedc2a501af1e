#include <lockstep/handlers/metrics/ranking.h>

#include <cmath>

namespace lockstep {
namespace detail {
namespace {

constexpr int8_t kIgnored = -1;

}  // namespace

RankingMetric::RankingMetric(const std::string& kind, const RankingOptions& options) : Metric(kind), options_(options) {
  if (options.average == Averaging::Samples) fail(kind, " cannot average over samples");
}

void RankingMetric::accumulate(const at::Tensor& given_predictions, const at::Tensor& given_targets) {
  const auto [predictions, targets] = with_classes_second(given_predictions, given_targets, options_.class_dim);
  if (!are_alike(predictions, targets)) {
    fail_on_shapes("one score for each target of 0 or 1. For several classes, pass probabilities and one-hot targets",
                   predictions, targets);
  }
  const int64_t labels = predictions.dim() > 1 && predictions.dim() == targets.dim() ? predictions.size(1) : 1;
  const auto arrange = [&](const at::Tensor& tensor) {
    return (labels > 1 ? tensor.movedim(1, -1) : tensor).reshape({-1, labels});
  };
  const at::Tensor scores = arrange(predictions);
  const auto [indices, counted] = labels_of(arrange(targets), 2, options_.ignored_target);
  const at::Tensor is_ignored = counted.logical_not();
  require(scores.eq(scores).logical_or(is_ignored), scores, "scores that are numbers");
  append("scores", scores);
  append("targets", indices.to(at::kChar).masked_fill(is_ignored, kIgnored));
}

std::vector<RankingMetric::Reached> RankingMetric::trace_curve(const at::Tensor& scores, const at::Tensor& targets) {
  const at::Tensor counted = targets.ne(kIgnored);
  const auto [sorted, order] = scores.masked_select(counted).to(at::kDouble).sort(0, /*descending=*/true);
  const at::Tensor sorted_targets = targets.masked_select(counted).index_select(0, order);
  const auto* score = sorted.const_data_ptr<double>();
  const auto* target = sorted_targets.const_data_ptr<int8_t>();
  std::vector<Reached> curve(1);
  for (int64_t i = 0; i < sorted.numel(); ++i) {
    if (i == 0 || score[i] != score[i - 1]) curve.push_back(curve.back());
    ++(target[i] == 1 ? curve.back().positives : curve.back().negatives);
  }
  return curve;
}

MetricValue RankingMetric::finish(const TensorMap& totals) const {
  at::Tensor scores = totals.at("scores");
  at::Tensor targets = totals.at("targets");
  if (options_.average == Averaging::Micro) {
    scores = scores.reshape({-1, 1});
    targets = targets.reshape({-1, 1});
  }
  const at::Tensor areas = scores.new_zeros({scores.size(1)}, at::kDouble);
  for (int64_t label = 0; label < scores.size(1); ++label) {
    const std::vector<Reached> curve = trace_curve(scores.select(1, label), targets.select(1, label));
    const double value = area(curve);
    if (std::isnan(value)) {
      throw NoSamplesError(concat(name(), " has no value", scores.size(1) > 1 ? concat(" for label ", label) : "",
                                  ", with ", std::llround(curve.back().positives), " targets of 1 and ",
                                  std::llround(curve.back().negatives), " of 0"));
    }
    areas[label].fill_(value);
  }
  if (options_.average != Averaging::Weighted) return options_.average == Averaging::None ? areas : areas.mean();
  const at::Tensor positives = targets.eq(1).sum(0);
  return mean(areas.mul(positives).sum(), positives.sum());
}

}  // namespace detail

double RocAuc::area(const std::vector<Reached>& curve) const {
  double sum = 0;
  for (size_t i = 1; i < curve.size(); ++i)
    sum += (curve[i].negatives - curve[i - 1].negatives) * (curve[i].positives + curve[i - 1].positives) / 2;
  return sum / (curve.back().positives * curve.back().negatives);
}

double AveragePrecision::area(const std::vector<Reached>& curve) const {
  double sum = 0;
  for (size_t i = 1; i < curve.size(); ++i) {
    const double precision = curve[i].positives / (curve[i].positives + curve[i].negatives);
    sum += (curve[i].positives - curve[i - 1].positives) * precision;
  }
  return sum / curve.back().positives;
}

}  // namespace lockstep
