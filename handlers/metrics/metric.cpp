#include <lockstep/handlers/metrics/metric.h>

#include <ATen/ops/stack.h>

#include <lockstep/core/tensor_text.h>
#include <lockstep/handlers/metrics/gather.h>

namespace lockstep {

using detail::concat;
using detail::fail;
using Kind = detail::Totals::Kind;

namespace {

/// Runs `work`, and says in its error which metric that is about.
template <class Work>
auto blaming(const std::string& metric, const Work& work) {
  try {
    return work();
  } catch (const Error& error) {
    fail("in ", metric, ", ", error.what());
  }
}

}  // namespace

bool detail::are_class_scores(const at::Tensor& scores, const at::Tensor& targets) {
  return scores.defined() && targets.defined() && scores.dim() > 1 && scores.dim() == targets.dim() + 1 &&
         scores.size(0) == targets.size(0) && scores.sizes().slice(2) == targets.sizes().slice(1);
}

bool detail::are_alike(const at::Tensor& predictions, const at::Tensor& targets) {
  const auto has_extra_one = [](const at::Tensor& longer, const at::Tensor& shorter) {
    return are_class_scores(longer, shorter) && longer.size(1) == 1;
  };
  return targets.defined() && (predictions.sizes() == targets.sizes() || has_extra_one(predictions, targets) ||
                               has_extra_one(targets, predictions));
}

void Metric::take_batch(const at::Tensor& predictions, const at::Tensor& targets) {
  if (predictions.defined() && predictions.numel() > 0) {
    accumulate(predictions, targets);
  } else if (targets.defined() && targets.dim() > 0 && targets.numel() > 0) {
    fail_on_shapes("predictions for its targets", predictions, targets);
  }
}

void Metric::put(Kind kind, const std::string& total, const at::Tensor& amount) {
  const detail::Piece* const piece = detail::InPiece::current();
  blaming(name(), [&] {
    piece != nullptr && piece->is_exact() ? totals_.put_piece(kind, total, amount, piece->seed)
                                          : totals_.put(kind, total, amount);
  });
}

void Metric::add(const std::string& total, const at::Tensor& amount) {
  put(Kind::Sum, total, amount);
}

void Metric::add(const std::string& total, double amount) {
  add(total, detail::as_tensor(amount));
}

void Metric::count_at(const std::string& total, at::IntArrayRef shape, const at::Tensor& places,
                      const at::Tensor& holds) {
  blaming(name(), [&] { totals_.count_at(total, shape, places, holds); });
}

void Metric::keep_least(const std::string& total, const at::Tensor& candidate) {
  put(Kind::Least, total, candidate);
}

void Metric::keep_greatest(const std::string& total, const at::Tensor& candidate) {
  put(Kind::Greatest, total, candidate);
}

void Metric::keep_moments(const std::string& total, const at::Tensor& values) {
  if (values.numel() == 0) return;
  const at::Tensor wide = values.to(at::kDouble);
  const at::Tensor centre = wide.mean();
  put(Kind::Moments, total, at::stack({centre.new_full({}, wide.numel()), centre, wide.sub(centre).square().sum()}));
}

void Metric::append(const std::string& total, const at::Tensor& rows) {
  put(Kind::Rows, total, rows);
}

void Metric::require(const at::Tensor& holds, const at::Tensor& values, const std::string& rule) {
  totals_.put_violations(rule, values, holds.logical_not());
}

Metric::Labels Metric::labels_of(const at::Tensor& targets, int64_t classes, int64_t ignored_target) {
  const at::Tensor given = targets.to(targets.is_floating_point() ? at::kDouble : at::kLong);
  Labels labels{.indices = given.to(at::kLong).clamp(0, classes - 1), .counted = given.ne(ignored_target)};
  totals_.put_violations(concat("whole targets from 0 to ", classes - 1, " (or ", ignored_target, ", to ignore one)"),
                         given, labels.indices.ne(given).logical_and(labels.counted));
  return labels;
}

std::pair<at::Tensor, at::Tensor> Metric::with_classes_second(const at::Tensor& predictions, const at::Tensor& targets,
                                                              ClassDim class_dim) const {
  detail::require_clear_classes(predictions, targets, class_dim, name());
  const bool has_classes_too = targets.defined() && targets.dim() == predictions.dim();
  return {detail::with_classes_second(predictions, class_dim, name()),
          has_classes_too ? detail::with_classes_second(targets, class_dim, name()) : targets};
}

void Metric::require_samples(const at::Tensor& count) const {
  if (count.item<double>() == 0) throw NoSamplesError(name() + " has had no samples that count, so it has no value");
}

double Metric::mean(const at::Tensor& sum, const at::Tensor& count) const {
  require_samples(count);
  return sum.item<double>() / count.item<double>();
}

void Metric::fail_on_shapes(const std::string& wanted, const at::Tensor& predictions, const at::Tensor& targets) const {
  fail(name(), " needs ", wanted, ", but got ", detail::describe(predictions), " and ", detail::describe(targets));
}

detail::Totals Metric::merge(const std::vector<TensorMap>& of_ranks) const {
  detail::Totals merged;
  for (const TensorMap& saved : of_ranks) blaming(name(), [&] { merged.absorb(saved); });
  return merged;
}

MetricValue Metric::value_of(const std::vector<TensorMap>& of_ranks) const {
  for (size_t rank = 0; rank < of_ranks.size(); ++rank) {
    if (const std::string violation = detail::Totals::find_violation(of_ranks[rank]); !violation.empty())
      fail(name(), " needs ", violation, of_ranks.size() > 1 ? concat(" on rank ", rank) : "");
  }
  const detail::Totals merged = merge(of_ranks);
  if (merged.empty()) throw NoSamplesError(name() + " has had no samples, so it has no value");
  return finish(blaming(name(), [&] { return merged.values(); }));
}

MetricValue Metric::compute(const World& world) const {
  return value_of(detail::gather_tensors(world.labelled(name()), totals_.saved()));
}

MetricValue Metric::compute_local() const {
  return value_of({totals_.saved()});
}

StateDict Metric::state_dict() const {
  if (!engine_world()) return StateDict({.tensors = totals_.saved()});
  return StateDict(
      {.tensors = merge(detail::gather_tensors(engine_world()->labelled(name()), totals_.saved())).saved()});
}

void Metric::load_state_dict(const StateDict& state) {
  reset();
  if (!engine_world() || engine_world()->rank() == 0) totals_.absorb(state.contents().tensors);
}

}  // namespace lockstep
