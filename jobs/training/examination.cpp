#include <lockstep/jobs/training/examination.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <map>

#include <ATen/ops/cross_entropy_loss.h>

#include <lockstep/engine/predict.h>
#include <lockstep/formats/csv.h>
#include <lockstep/jobs/training/recipe.h>

namespace lockstep::jobs {
namespace {

constexpr int64_t kMistakesShown = 24;
constexpr int64_t kValuesShown = 6;

template <class Number>
std::span<const Number> elements_of(const at::Tensor& contiguous) {
  return {contiguous.const_data_ptr<Number>(), static_cast<size_t>(contiguous.numel())};
}

template <class Real>
std::string shortest_text(Real number) {
  std::array<char, 32> text{};
  return {text.data(), std::to_chars(text.data(), text.data() + text.size(), number).ptr};
}

/// The places of the largest of `sizes` that are above 0, in falling order.
std::vector<int64_t> worst_of(const at::Tensor& sizes) {
  const at::Tensor order = sizes.nan_to_num(0).argsort(/*stable=*/true, 0, /*descending=*/true);
  const int64_t count = std::min(kMistakesShown, sizes.gt(0).sum().item<int64_t>());
  return {order.const_data_ptr<int64_t>(), order.const_data_ptr<int64_t>() + count};
}

/// A name such as "-1" is no formula, and must read as the label that it was.
std::string text_cell(const std::string& text) {
  const bool is_signed_number = text.size() > 1 && (text[0] == '-' || text[0] == '+') &&
                                text.find_first_not_of("0123456789.", 1) == std::string::npos;
  return is_signed_number ? text : csv_cell(text);
}

class ExaminerOfModel : public Examiner {
 public:
  ExaminerOfModel(const Job& job, const Model& model, const Criterion& criterion)
      : job_(job), model_(model), criterion_(criterion) {}

 protected:
  /// What `reduce` makes of each batch's predictions and targets. It is empty on the other ranks.
  [[nodiscard]] TensorTree collect(
      const Samples& samples, const std::function<TensorTree(const at::Tensor&, const at::Tensor&)>& reduce) const {
    const TensorTree all = lockstep::predict(
        model_, batches_in_order(model_.world(), job_, samples),
        [&](const Batch& batch) { return reduce(criterion_.predictions(model_, batch), batch.targets); });
    return model_.world().rank() == 0 ? all : TensorTree();
  }

  [[nodiscard]] Json scores_of(const Samples& samples, Json metrics) const {
    if (metrics.empty()) {
      SupervisedEngine evaluator = criterion_.evaluator(model_, {});
      const State& state = evaluator.run(batches_in_order(model_.world(), job_, samples));
      for (const auto& [name, value] : state.metrics) metrics[name] = static_cast<double>(value);
    }
    Json scores;
    for (const auto& [name, value] : metrics.items()) scores["validation_" + name] = value;
    scores["validation_samples"] = samples.size();
    return scores;
  }

  [[nodiscard]] std::string loss() const { return job_.find<std::string>("loss").value_or(""); }

 private:
  const Job& job_;
  const Model& model_;
  const Criterion& criterion_;
};

/// For a model that gives each sample a score for each class.
class ClassExaminer final : public ExaminerOfModel {
 public:
  ClassExaminer(const Job& job, const Model& model, const Criterion& criterion, std::vector<std::string> classes)
      : ExaminerOfModel(job, model, criterion), classes_(std::move(classes)) {}

  [[nodiscard]] Findings examine(const Samples& samples, const Json& /*metrics*/) const override {
    const TensorTree all = collect(samples, [](const at::Tensor& logits, const at::Tensor& targets) {
      TensorTree row = likeliest(logits);
      row.add("label", targets);
      row.add("loss", at::cross_entropy_loss(logits.to(at::kDouble), targets, {}, at::Reduction::None));
      return row;
    });
    if (all.empty()) return {};
    const at::Tensor labels = all["label"], predictions = all["prediction"], scores = all["score"];
    const at::Tensor losses = all["loss"], is_right = predictions.eq(labels);
    const auto counted = labels.ne(kIgnoredTarget).sum().item<double>();
    Findings findings{{{"validation_loss", losses.sum().item<double>() / counted},
                       {"validation_accuracy", is_right.sum().item<double>() / counted},
                       {"validation_samples", samples.size()},
                       {"per_class", count_by_class(elements_of<int64_t>(labels), elements_of<int64_t>(predictions))}}};
    for (const int64_t index : worst_of(losses.masked_fill(is_right, 0))) {
      findings.mistakes.push_back({samples.name(index), samples.exhibit(index), name_of(labels[index].item<int64_t>()),
                                   name_of(predictions[index].item<int64_t>()), scores[index].item<double>()});
    }
    return findings;
  }

  void tabulate(const Samples& samples, std::ostream& csv) const override {
    const TensorTree all =
        collect(samples, [](const at::Tensor& logits, const at::Tensor&) { return likeliest(logits); });
    if (all.empty()) return;
    const at::Tensor predictions = all["prediction"], scores = all["score"];
    csv << "input,prediction,score\n";
    for (int64_t index = 0; index < samples.size(); ++index) {
      csv << text_cell(samples.name(index)) << ',' << text_cell(name_of(elements_of<int64_t>(predictions)[index]))
          << ',' << shortest_text(elements_of<float>(scores)[index]) << '\n';
    }
  }

 private:
  static TensorTree likeliest(const at::Tensor& logits) {
    return {{"prediction", logits.argmax(1)}, {"score", logits.softmax(1, at::kFloat).amax(1)}};
  }

  /// An exported model may have more outputs than the data has classes.
  [[nodiscard]] std::string name_of(int64_t label) const {
    return label < std::ssize(classes_) ? classes_[label] : std::to_string(label);
  }

  /// A matrix of confusions would grow with the square of the classes.
  [[nodiscard]] Json count_by_class(std::span<const int64_t> labels, std::span<const int64_t> predictions) const {
    std::vector<std::map<int64_t, int64_t>> taken_for(classes_.size());
    std::map<int64_t, int64_t> predicted;
    for (size_t index = 0; index < labels.size(); ++index) {
      if (labels[index] == kIgnoredTarget) continue;
      ++taken_for.at(labels[index])[predictions[index]];
      ++predicted[predictions[index]];
    }
    Json rows = Json::array();
    for (int64_t label = 0; label < std::ssize(classes_); ++label) {
      std::map<int64_t, int64_t>& counts = taken_for[label];
      int64_t total = 0;
      for (const auto& [prediction, count] : counts) total += count;
      Json row{
          {"name", classes_[label]}, {"samples", total}, {"correct", counts[label]}, {"predicted", predicted[label]}};
      counts.erase(label);
      if (!counts.empty())
        row["confused_with"] =
            name_of(std::ranges::max_element(counts, {}, [](auto& pair) { return pair.second; })->first);
      rows.push_back(std::move(row));
    }
    return rows;
  }

  std::vector<std::string> classes_;
};

/// For any other, such as a regression.
class ValueExaminer final : public ExaminerOfModel {
 public:
  using ExaminerOfModel::ExaminerOfModel;

  [[nodiscard]] Findings examine(const Samples& samples, const Json& metrics) const override {
    Findings findings{scores_of(samples, metrics)};
    if (loss() != "mse" && loss() != "l1")
      return findings;  // Only these say that a prediction should equal its target.
    const TensorTree all = collect(samples, [](const at::Tensor& predictions, const at::Tensor& targets) {
      const at::Tensor given = as_rows(predictions), wanted = as_rows(targets);
      return TensorTree{{"error", given.sub(wanted).abs().mean(1)},
                        {"prediction", given.slice(1, 0, kValuesShown + 1)},
                        {"target", wanted.slice(1, 0, kValuesShown + 1)}};
    });
    if (all.empty()) return {};
    const at::Tensor errors = all["error"];
    const auto excerpt = [&](const char* field, int64_t index) {
      const at::Tensor row = all[field].tensor()[index];
      return values_text(row.slice(0, 0, kValuesShown)) + (row.numel() > kValuesShown ? " ..." : "");
    };
    for (const int64_t index : worst_of(errors)) {
      findings.mistakes.push_back({samples.name(index), samples.exhibit(index), excerpt("target", index),
                                   excerpt("prediction", index), errors[index].item<double>()});
    }
    return findings;
  }

  void tabulate(const Samples& samples, std::ostream& csv) const override {
    const TensorTree all = collect(samples, [&](const at::Tensor& predictions, const at::Tensor&) {
      return as_rows(loss() == "cross_entropy" ? predictions.argmax(1) : predictions);
    });
    if (all.empty()) return;
    const at::Tensor rows = all.tensor();
    csv << "input,prediction,score\n";
    for (int64_t index = 0; index < samples.size(); ++index)
      csv << text_cell(samples.name(index)) << ',' << values_text(rows[index]) << ",\n";
  }

 private:
  static at::Tensor as_rows(const at::Tensor& values) { return values.unsqueeze(-1).flatten(1); }

  static std::string values_text(const at::Tensor& row) {
    const at::Tensor values = row.to(at::kDouble).contiguous();
    std::string text;
    for (const double value : elements_of<double>(values))
      text += (text.empty() ? "" : " ") +
              (row.scalar_type() == at::kDouble ? shortest_text(value) : shortest_text(static_cast<float>(value)));
    return text;
  }
};

}  // namespace

std::unique_ptr<Examiner> examiner_of(const Job& job, const Prepared& prepared, const Model& model,
                                      const Criterion& criterion) {
  std::vector<std::string> classes = prepared.classes();
  if (classes.empty()) return std::make_unique<ValueExaminer>(job, model, criterion);
  return std::make_unique<ClassExaminer>(job, model, criterion, std::move(classes));
}

}  // namespace lockstep::jobs
