#include <lockstep/jobs/tasks/arrays/objective.h>

#include <ATen/ops/l1_loss.h>

#include <lockstep/handlers/metrics/loss.h>
#include <lockstep/handlers/prebuilt.h>
#include <lockstep/jobs/tasks/arrays/loss_file.h>

namespace lockstep::jobs {
namespace {

WeightedLoss mean_absolute_error(const at::Tensor& predictions, const at::Tensor& targets) {
  if (predictions.sizes() != targets.sizes())
    throw Error("l1 needs equal shapes, but got ", predictions.sizes(), " and ", targets.sizes());
  return {at::l1_loss(predictions, targets), targets.numel()};
}

class ScoredObjective : public Objective {
 public:
  /// Without `class_dim`, the predictions are no scores for classes.
  explicit ScoredObjective(ClassDim class_dim) : class_dim_(class_dim) {}

  [[nodiscard]] SupervisedEngine evaluator(const Model& model, const EvaluatorOptions& options) const final {
    SupervisedEngine engine = loss_evaluator(model, options);
    if (class_dim_) engine.attach("accuracy", Accuracy({.class_dim = class_dim_}));
    return engine;
  }

  [[nodiscard]] at::Tensor predictions(const Model& model, const Batch& batch) const final {
    const at::Tensor values = predictions_of(model.module(), batch);
    return class_dim_ ? values.movedim(*class_dim_, 1) : values;
  }

 protected:
  [[nodiscard]] bool has_accuracy() const { return static_cast<bool>(class_dim_); }

 private:
  [[nodiscard]] virtual SupervisedEngine loss_evaluator(const Model& model, const EvaluatorOptions& options) const = 0;

  ClassDim class_dim_;
};

class FunctionObjective final : public ScoredObjective {
 public:
  FunctionObjective(LossFunction function, ClassDim class_dim)
      : ScoredObjective(class_dim), function_(std::move(function)) {}

  [[nodiscard]] WeightedLoss loss(const ExportedModel& model, const Batch& batch) const override {
    return function_(predictions_of(model, batch), batch.targets);
  }

  [[nodiscard]] SupervisedEngine trainer(const Model& model, Optimizer& optimizer,
                                         const TrainerOptions& options) const override {
    return supervised_trainer(model, optimizer, function_, options);
  }

 private:
  [[nodiscard]] SupervisedEngine loss_evaluator(const Model& model, const EvaluatorOptions& options) const override {
    SupervisedEngine engine = supervised_evaluator(model, options);
    engine.attach("loss", Loss(function_));
    return engine;
  }

  LossFunction function_;
};

class OwnObjective final : public ScoredObjective {
 public:
  using ScoredObjective::ScoredObjective;

  [[nodiscard]] WeightedLoss loss(const ExportedModel& model, const Batch& batch) const override {
    const ExportedModel::Result result = model.run(batch.arguments());
    return {result.loss, result.loss_weight.defined() ? Weight(result.loss_weight) : Weight(batch.sample_count())};
  }

  [[nodiscard]] SupervisedEngine trainer(const Model& model, Optimizer& optimizer,
                                         const TrainerOptions& options) const override {
    return supervised_trainer(model, optimizer, kOwnLoss, options);
  }

 private:
  [[nodiscard]] SupervisedEngine loss_evaluator(const Model& model, const EvaluatorOptions& options) const override {
    SupervisedEngine engine =
        supervised_evaluator(model, {.precision = options.precision, .keeps_predictions = has_accuracy()});
    engine.attach("loss", OwnLoss());
    return engine;
  }
};

class FileObjective final : public ScoredObjective {
 public:
  FileObjective(const std::filesystem::path& path, ClassDim class_dim) : ScoredObjective(class_dim), file_(path) {}

  [[nodiscard]] WeightedLoss loss(const ExportedModel& model, const Batch& batch) const override {
    return file_(predictions_of(model, batch), batch);
  }

  [[nodiscard]] SupervisedEngine trainer(const Model& model, Optimizer& optimizer,
                                         const TrainerOptions& options) const override {
    return supervised_trainer(model, optimizer, step_of(model), options);
  }

 private:
  [[nodiscard]] SupervisedEngine loss_evaluator(const Model& model, const EvaluatorOptions& options) const override {
    SupervisedEngine engine = supervised_evaluator(model, step_of(model), options);
    engine.attach("loss", OwnLoss());
    return engine;
  }

  [[nodiscard]] std::function<StepResult(const Batch&)> step_of(const Model& model) const {
    file_.to(model.world().device());
    return [model, file = file_](const Batch& batch) -> StepResult {
      const at::Tensor values = predictions_of(model.module(), batch);
      return {values, batch.targets, file(values, batch)};
    };
  }

  LossFile file_;
};

}  // namespace

at::Tensor predictions_of(const ExportedModel& model, const Batch& batch) {
  TensorTree arguments;
  if (batch.inputs.defined()) arguments.add("", batch.inputs);
  for (size_t place = 0; place < batch.fields.size(); ++place) {
    if (batch.fields.name(place) != kLossFields) arguments.add(batch.fields.name(place), batch.fields[place]);
  }
  const TensorTree outputs = model.run(arguments).outputs;
  if (outputs.contains("logits")) return outputs["logits"];
  for (const auto& [name, output] : outputs.leaves()) {
    if (output.dim() > 0) return output;
  }
  throw Error("the model returns no predictions, with a row for each sample. Beside its own loss, it can return them ",
              "as in {'loss': loss, 'logits': predictions}");
}

std::unique_ptr<Objective> objective_of(const Prepared& prepared) {
  const std::string loss = prepared.facts.value("loss", "cross_entropy");
  const ClassDim class_dim =
      prepared.facts.contains("class_dim") ? prepared.facts["class_dim"].get<int64_t>() : ClassDim();
  if (loss == "mse") return std::make_unique<FunctionObjective>(mean_squared_error, ClassDim());
  if (loss == "l1") return std::make_unique<FunctionObjective>(mean_absolute_error, ClassDim());
  if (loss == "own") return std::make_unique<OwnObjective>(class_dim);
  if (loss == "file") return std::make_unique<FileObjective>(prepared.folder / "loss.pt2", class_dim);
  if (prepared.facts.contains("classes")) return std::make_unique<FunctionObjective>(cross_entropy, 1);
  return std::make_unique<FunctionObjective>(CrossEntropy({.class_dim = class_dim}), class_dim);
}

std::unique_ptr<Criterion> criterion_of(const Job& /*job*/, const Prepared& prepared) {
  return objective_of(prepared);
}

}  // namespace lockstep::jobs
