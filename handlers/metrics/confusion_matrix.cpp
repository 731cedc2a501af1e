#include <lockstep/handlers/metrics/confusion_matrix.h>

namespace lockstep {

void ConfusionMatrix::accumulate(const at::Tensor& predictions, const at::Tensor& targets) {
  const Decisions decisions = decide(predictions, targets);
  const int64_t classes = decisions.classes;
  const at::Tensor cells = decisions.guesses.add(decisions.targets, classes);
  count_at("counts", {classes, classes}, cells, decisions.decided);
  add("undecided", decisions.counted.ne(decisions.decided).sum());
}

MetricValue ConfusionMatrix::finish(const TensorMap& totals) const {
  using Normalize = ConfusionMatrixOptions::Normalize;
  if (const auto undecided = totals.at("undecided").item<int64_t>(); undecided > 0)
    detail::fail(name(), " saw scores of NaN, which predict no class, for ", undecided, " of its targets");
  const at::Tensor& counts = totals.at("counts");
  require_samples(counts.sum());
  if (normalize_ == Normalize::None) return counts;
  if (normalize_ == Normalize::All) return counts.div(counts.sum());
  return counts.div(counts.sum(normalize_ == Normalize::Rows ? 1 : 0, /*keepdim=*/true).clamp_min(1));
}

}  // namespace lockstep
