#include <lockstep/jobs/tasks/arrays/matching.h>

#include <algorithm>

#include <c10/core/GradMode.h>

#include <lockstep/jobs/tasks/arrays/objective.h>

namespace lockstep::jobs {
namespace {

using Role = Column::Role;

Column column_for(const Job& job, const std::string& key, Role role, const TensorInfo& input) {
  const std::string name = input.name.substr(input.name.rfind('.') + 1);  // It may be an entry of a dict.
  if (input.sizes.empty())
    job.refuse(key, "its input " + quote(name) + " is a single number, but each needs a row for each sample");
  if (input.sizes[0] != -1) {
    job.refuse(key, "its input " + quote(name) + " was exported for batches of just " + std::to_string(input.sizes[0]) +
                        " rows. Export it with lockstep_export.export, which lets the batch size vary");
  }
  return {.role = role,
          .name = name,
          .array = role == Role::Targets ? "targets" : name,
          .type = input.type,
          .shape = input.sizes,
          .taker = "the " + key + "'s input " + quote(name),
          .is_for_loss = role != Role::Input};
}

TensorInfo prediction_info(const Job& job, const ExportedModel& model) {
  std::vector<TensorInfo> outputs = model.outputs();
  std::erase_if(outputs, [](const TensorInfo& output) { return output.sizes.empty(); });
  const auto logits = std::ranges::find(outputs, "logits", &TensorInfo::name);
  if (logits != outputs.end()) return *logits;
  if (outputs.size() == 1 || model.returns_loss()) return outputs.empty() ? TensorInfo() : outputs[0];
  job.refuse("model", "it returns " + std::to_string(outputs.size()) +
                          " tensors with rows. Return just the predictions, or name them 'logits' in a dict");
}

/// The shape of the labels for scores that have their classes along `class_dim`.
std::vector<int64_t> shape_of_labels(std::vector<int64_t> scores, int64_t class_dim) {
  scores.erase(class_dim < 0 ? scores.end() - 1 : scores.begin() + 1);
  return scores;
}

/// The dimensions along which `scores` could have two or more classes for those targets.
std::vector<int64_t> class_dims_of(const std::vector<int64_t>& scores, const at::Tensor& targets) {
  std::vector<int64_t> found;
  const auto consider = [&](int64_t class_dim, int64_t classes) {
    if (classes > 1 && in_shape(targets, shape_of_labels(scores, class_dim)).defined()) found.push_back(class_dim);
  };
  if (scores.size() > 1) consider(1, scores[1]);
  if (scores.size() > 2) consider(-1, scores.back());
  return found;
}

/// For a loss that goes by a name.
Column targets_for(const std::string& loss, const TensorInfo& predictions, ClassDim class_dim) {
  Column column{.role = Role::Targets,
                .array = "targets",
                .type = predictions.type,
                .shape = predictions.sizes,
                .taker = "the loss " + loss + " of the model's predictions " + shape_text(predictions.sizes),
                .is_for_loss = true};
  if (!class_dim) return column;
  column.type = at::kLong;
  column.shape = shape_of_labels(predictions.sizes, *class_dim);
  column.classes = *class_dim < 0 ? predictions.sizes.back() : predictions.sizes[1];
  return column;
}

int64_t only_class_dim(const std::vector<int64_t>& class_dims, const TensorInfo& predictions, const Array& targets) {
  if (class_dims.size() == 1) return class_dims[0];
  throw Error("the model's predictions are ", shape_text(predictions.sizes), ", and ", targets.place, " is ",
              targets.values.sizes(),
              class_dims.empty() ? ". The loss cross_entropy needs scores [N, classes, ...] for two or more classes, "
                                   "and labels [N, ...] that count from 0. Of one-hot targets, save the argmax"
                                 : ", so the classes could be second or last. Have the model return its own loss, or "
                                   "give the loss as a file");
}

/// Whether they could be the labels of that column, for a loss that does not say so.
bool are_labels(const at::Tensor& targets, const Column& column) {
  if (targets.is_floating_point()) return false;
  const at::Tensor labels = targets.to(at::kLong);
  return labels.ge(0).logical_and(labels.lt(column.classes)).logical_or(labels.eq(kIgnoredTarget)).all().item<bool>();
}

/// Marks the inputs that a model takes for its own loss, so that it can predict without them.
void mark_inputs_for_loss(std::vector<Column>& columns, const ExportedModel& model, const Arrays& arrays) {
  const c10::NoGradGuard no_grad;
  const auto predict = [&](bool is_labelled) {
    const ArrayRows rows(columns, arrays, is_labelled);
    return predictions_of(model, rows.fetch({row_numbers(0, std::min<int64_t>(rows.size(), 4))})).nan_to_num();
  };
  for (Column& column : columns) {
    if (column.role != Role::Input || !is_name_of_targets(column.name)) continue;
    column.is_for_loss = true;
    column.is_for_loss = predict(true).equal(predict(false));
  }
}

}  // namespace

Json match_arrays(const Job& job, const ExportedModel& model, const std::optional<LossFile>& file,
                  const Arrays& arrays) {
  const auto found = arrays.by_name.find("targets");
  const Array* targets = found == arrays.by_name.end() ? nullptr : &found->second;
  const TensorInfo predictions = prediction_info(job, model);
  const std::vector<int64_t> class_dims =
      targets != nullptr ? class_dims_of(predictions.sizes, targets->values) : std::vector<int64_t>();
  const std::string usual = model.returns_loss() ? "own" : class_dims.empty() ? "mse" : "cross_entropy";
  const std::string loss = file ? "file" : job.find<std::string>("loss").value_or(usual);
  if (loss == "own" && !model.returns_loss())
    job.refuse("loss", "the model returns none. It must return one number, or a dict with 'loss'");
  if (loss != "own" && predictions.sizes.empty())
    job.refuse("loss", "the model returns only its own loss, and no predictions");
  if (loss != "own" && targets == nullptr)
    throw Error("there is no array 'targets': ", arrays.listing(), ". Give that name to what the model should predict");

  std::vector<Column> columns;
  for (const TensorInfo& input : model.inputs()) {
    Column& column = columns.emplace_back(column_for(job, "model", Role::Input, input));
    if (is_name_of_targets(column.name) && !arrays.by_name.contains(column.name) && model.inputs().size() > 1)
      column.array = "targets";
  }
  for (size_t place = 0; file && place < file->inputs().size(); ++place) {
    const Column column = column_for(job, "loss", place == 1 ? Role::Targets : Role::LossField, file->inputs()[place]);
    if (place > 0) columns.push_back(column);
  }

  Json facts{{"loss", loss}, {"defaults", {{"loss", usual}}}};
  if (loss == "cross_entropy") {
    facts["class_dim"] = only_class_dim(class_dims, predictions, *targets);
    columns.push_back(targets_for(loss, predictions, facts["class_dim"].get<int64_t>()));
    for (int64_t label = 0; predictions.sizes.size() == 2 && label < predictions.sizes[1]; ++label)
      facts["classes"].push_back(std::to_string(label));
  } else if (loss == "mse" || loss == "l1") {
    columns.push_back(targets_for(loss, predictions, {}));
  } else if (!class_dims.empty() && predictions.sizes.size() == 2) {
    // With more dimensions, such a loss may shift its labels, as a language model's does.
    const Column labels = targets_for(loss, predictions, 1);
    const auto own = std::ranges::find(columns, Role::Targets, &Column::role);
    if (are_labels(targets->values, labels) && (own == columns.end() || own->shape == labels.shape)) {
      facts["class_dim"] = 1;
      if (own == columns.end()) columns.push_back(labels);
    }
  }

  columns = with_lone_input(columns, arrays);
  const ArrayRows fitting(columns, arrays, /*is_labelled=*/true);
  for (const auto& [name, array] : arrays.by_name) {
    if (std::ranges::count(columns, name, &Column::array) > 0) continue;
    throw Error("neither the model nor the loss takes ", array.place,
                ". Give it the name of one of their inputs, or take it out of the data");
  }
  if (model.returns_loss() && !predictions.sizes.empty()) mark_inputs_for_loss(columns, model, arrays);
  facts["columns"] = columns;
  return facts;
}

}  // namespace lockstep::jobs
