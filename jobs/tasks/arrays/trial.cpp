#include <lockstep/jobs/tasks/arrays/trial.h>

#include <algorithm>
#include <iomanip>

#include <ATen/ops/arange.h>
#include <c10/core/GradMode.h>

namespace lockstep::jobs {
namespace {

constexpr int64_t kElementsAtOnce = 1 << 20;
constexpr int64_t kFirstRows = 4;
constexpr size_t kMostDoubts = 256;

/// A value that only the model or the loss can judge: an index that may be past a table's end, or a NaN that may be
/// masked.
struct Doubt {
  int64_t row;
  std::string text;  ///< Such as "row 3 of 'x.npy' holds nan".
  bool is_finite;
};

/// `place` counts the elements of all rows.
Doubt doubt_at(const Array& array, int64_t place, bool is_finite) {
  const int64_t width = array.values.numel() / array.values.size(0), row = place / width;
  const at::Tensor value = array.values[row].flatten()[place % width];
  return {row, c10::str("row ", row, " of ", array.place, " holds ", std::setprecision(9), value.item()), is_finite};
}

int64_t place_of_highest(const at::Tensor& values) {
  return values.to(at::kDouble).argmax().item<int64_t>();
}

/// Throws for values that the column's type or classes do not allow. `stored` starts at the element `start`.
void check_whole_numbers(const ArrayRows::Source& source, const at::Tensor& stored, int64_t start) {
  const auto& [column, array] = source;
  const at::Tensor given = stored.to(column.type);
  at::Tensor is_wrong = given.to(at::kDouble).ne(stored.to(at::kDouble));
  if (column.classes > 0)
    is_wrong.logical_or_(given.lt(0).logical_or(given.ge(column.classes)).logical_and(given.ne(kIgnoredTarget)));
  if (!is_wrong.any().item<bool>()) return;
  const std::string wanted = column.classes > 0
                                 ? c10::str("labels from 0 to ", column.classes - 1, " (or -100 for none)")
                                 : c10::str("values of the type ", c10::getDtypeNames(column.type).first);
  throw Error(doubt_at(array, start + place_of_highest(is_wrong), true).text, ", but ", wanted, " are needed for ",
              column.taker);
}

std::vector<Doubt> scan_values(const ArrayRows::Source& source) {
  const auto& [column, array] = source;
  const int64_t rows = array.values.size(0), width = array.values.numel() / rows;
  const int64_t step = std::max<int64_t>(kElementsAtOnce / width, 1);
  std::vector<Doubt> doubts;
  for (int64_t first = 0; first < rows; first += step) {
    const at::Tensor stored = array.values.slice(0, first, first + step).reshape({-1, width});
    if (c10::isIntegralType(column.type, /*includeBool=*/true)) {
      check_whole_numbers(source, stored, first * width);
      if (column.classes > 0 || doubts.size() >= kMostDoubts) continue;
      for (const at::Tensor& values : {stored, stored.to(at::kDouble).neg()})
        doubts.push_back(doubt_at(array, first * width + place_of_highest(values), true));
    } else if (const at::Tensor given = stored.to(column.type); !given.sum().isfinite().item<bool>()) {
      const at::Tensor is_odd = given.isfinite().logical_not(), odd_rows = is_odd.any(1).nonzero();
      for (int64_t next = 0; next < odd_rows.size(0); ++next) {
        if (doubts.size() == kMostDoubts) return doubts;
        const auto row = odd_rows[next].item<int64_t>();
        doubts.push_back(doubt_at(array, (first + row) * width + place_of_highest(is_odd[row]), false));
      }
    }
  }
  return doubts;
}

Batch first_rows_of(const ArrayRows& rows) {
  return rows.fetch({row_numbers(0, std::min(rows.size(), kFirstRows))});
}

bool is_all_finite(const at::Tensor& values) {
  return !values.defined() || values.isfinite().all().item<bool>();
}

}  // namespace

void Trial::check(const ArrayRows& rows, bool training) const {
  std::vector<Doubt> doubts;
  for (const ArrayRows::Source& source : rows.sources())
    std::ranges::move(scan_values(source), std::back_inserter(doubts));

  const std::string first_rows = "the first rows of " + rows.sources().front().array.place + " fail";
  model_.eval();
  run(first_rows_of(rows), first_rows, /*with_gradients=*/false);
  for (const Doubt& doubt : doubts) {
    if (run(rows.fetch({{doubt.row}}), doubt.text + ", which fails", !doubt.is_finite) || doubt.is_finite) continue;
    throw Error(doubt.text, ", so ", objective_ != nullptr ? "the loss or its gradient" : "the prediction",
                " is not finite. Remove such rows, or fill those values in");
  }
  if (!training) return;
  model_.train();
  run(first_rows_of(rows), first_rows + " in training", /*with_gradients=*/true);
  model_.eval();
}

void Trial::check_logits(const ArrayRows& rows, int64_t class_dim) const {
  const at::Tensor scores = predictions_of(model_, first_rows_of(rows)).detach();
  if (scores.lt(0).any().item<bool>() || scores.sum(class_dim).sub(1).abs().gt(1e-5).any().item<bool>()) return;
  throw Error("the model returns probabilities, but cross_entropy takes logits. Remove its last softmax");
}

void Trial::check_shares(const ArrayRows& rows, const LossFile& loss) const {
  // Running the model on all rows would take as long as an epoch, so a few predictions stand in for all.
  const at::Tensor few = predictions_of(model_, first_rows_of(rows)).detach();
  const int64_t step = std::clamp<int64_t>(kElementsAtOnce / few[0].numel(), 3, 1024);
  const ArrayRows rest = rows.without_inputs();
  for (int64_t first = 0; first < rows.size(); first += step) {
    const int64_t count = std::min(step, rows.size() - first);
    loss.check_shares(few.index_select(0, at::arange(count).remainder(few.size(0))),
                      rest.fetch({row_numbers(first, count)}),
                      c10::str("rows ", first, " to ", first + count - 1, " of ", rest.sources().front().array.place));
  }
}

bool Trial::run(const Batch& batch, const std::string& where, bool with_gradients) const try {
  const c10::AutoGradMode gradients(with_gradients);
  if (objective_ == nullptr) return is_all_finite(predictions_of(model_, batch));
  const WeightedLoss loss = objective_->loss(model_, batch);
  if (loss.weight->value() == 0) return true;
  if (!loss.mean.requires_grad()) return is_all_finite(loss.mean);
  loss.mean.backward();
  const auto is_finite = [](const at::Tensor& parameter) { return is_all_finite(parameter.grad()); };
  return is_all_finite(loss.mean) && std::ranges::all_of(model_.parameters(), is_finite);
} catch (const c10::Error& error) {
  throw Error(where, ": ", error.what_without_backtrace());
} catch (const Error& error) {
  throw Error(where, ": ", error.what());
}

}  // namespace lockstep::jobs
