#include <lockstep/jobs/tasks/arrays/columns.h>

#include <algorithm>
#include <numeric>

#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>

#include <lockstep/engine/data/dataset_views.h>
#include <lockstep/jobs/tasks/arrays/loss_file.h>

namespace lockstep::jobs {
namespace {

class ArraySamples final : public Samples {
 public:
  ArraySamples(ArrayRows rows, std::vector<int64_t> indices) : rows_(std::move(rows)), indices_(std::move(indices)) {}

  [[nodiscard]] int64_t size() const override { return std::ssize(indices_); }
  [[nodiscard]] std::string name(int64_t index) const override { return std::to_string(indices_.at(index)); }

  [[nodiscard]] DataLoader<Batch> loader(const World& world, DataLoaderOptions options) const override {
    options.workers = world.device().is_cpu() ? 0 : 1;  // There, handing a batch over costs more than gathering it.
    return {world, Subset(rows_, indices_), options};
  }

 private:
  ArrayRows rows_;
  std::vector<int64_t> indices_;
};

bool fits_shape(at::IntArrayRef sizes, at::IntArrayRef shape) {
  return std::ranges::equal(sizes, shape, [](int64_t size, int64_t wanted) { return wanted == -1 || size == wanted; });
}

Array array_for(const Column& column, const Arrays& arrays) {
  const auto found = arrays.by_name.find(column.array);
  if (found == arrays.by_name.end()) {
    throw Error("there is no array ", quote(column.array), " for ", column.taker, ": ", arrays.listing(),
                ". Arrays must have the names of the model's inputs, and 'targets'");
  }
  const auto& [stored, place] = found->second;
  const at::Tensor values = in_shape(stored, column.shape);
  if (!values.defined())
    throw Error(place, " has the shape ", stored.sizes(), ", but ", shape_text(column.shape), " is needed for ",
                column.taker);
  if (values.is_complex() && !c10::isComplexType(column.type))
    throw Error(place, " holds complex numbers, but real ones are needed for ", column.taker);
  return {values, place};
}

Array zeros_for(const Column& column, int64_t rows, const Arrays& arrays) {
  // A size that varies, such as a length, is taken to be that of the other arrays.
  const at::Tensor& other = arrays.by_name.begin()->second.values;
  std::vector<int64_t> shape{rows};
  for (int64_t dimension = 1; dimension < std::ssize(column.shape); ++dimension) {
    const int64_t size = column.shape[dimension];
    shape.push_back(size != -1 ? size : other.size(std::min(dimension, other.dim() - 1)));
  }
  return {at::zeros({}, column.type).expand(shape), "zeros"};
}

}  // namespace

void to_json(Json& json, const Column& column) {
  json = {{"role", column.role},       {"name", column.name},
          {"array", column.array},     {"type", column.type},
          {"shape", column.shape},     {"taker", column.taker},
          {"classes", column.classes}, {"is_for_loss", column.is_for_loss}};
}

void from_json(const Json& json, Column& column) {
  column = {json.at("role"),  json.at("name"),  json.at("array"),   json.at("type"),
            json.at("shape"), json.at("taker"), json.at("classes"), json.at("is_for_loss")};
}

std::string shape_text(const std::vector<int64_t>& shape) {
  std::string text;
  for (const int64_t size : shape) text += text.empty() ? "N" : size == -1 ? ", any" : ", " + std::to_string(size);
  return '[' + text + ']';
}

at::Tensor in_shape(const at::Tensor& values, const std::vector<int64_t>& shape) {
  if (fits_shape(values.sizes(), shape)) return values;
  at::Tensor view = values;
  for (int64_t dimension = view.dim() - 1; dimension > 0; --dimension) view = view.squeeze(dimension);
  for (int64_t dimension = 1; dimension < std::ssize(shape) && dimension <= view.dim(); ++dimension) {
    if (shape[dimension] == 1) view = view.unsqueeze(dimension);
  }
  return fits_shape(view.sizes(), shape) ? view : at::Tensor();
}

std::vector<Column> with_lone_input(std::vector<Column> columns, const Arrays& arrays) {
  const auto is_input = [](const Column& it) { return it.role == Column::Role::Input && it.array != "targets"; };
  std::vector<std::string> spare;
  for (const auto& [name, array] : arrays.by_name) {
    if (name != "targets" && std::ranges::count(columns, name, &Column::array) == 0) spare.push_back(name);
  }
  if (spare.size() != 1 || std::ranges::count_if(columns, is_input) != 1) return columns;
  Column& input = *std::ranges::find_if(columns, is_input);
  if (!arrays.by_name.contains(input.array)) input.array = spare.front();
  return columns;
}

ArrayRows::ArrayRows(const std::vector<Column>& columns, const Arrays& arrays, bool is_labelled)
    : size_(arrays.by_name.begin()->second.values.size(0)),
      has_one_input_(std::ranges::count(columns, Column::Role::Input, &Column::role) == 1) {
  for (const Column& column : with_lone_input(columns, arrays)) {
    if (is_labelled || !column.is_for_loss) {
      sources_.push_back({column, array_for(column, arrays)});
    } else if (column.role == Column::Role::Input) {
      sources_.push_back({column, zeros_for(column, size_, arrays)});
    }
  }
}

Batch ArrayRows::fetch(const BatchRequest& request) const {
  const at::Tensor indices = at::tensor(request.indices, at::kLong);
  Batch batch;
  TensorTree loss_fields;
  for (const auto& [column, array] : sources_) {
    const at::Tensor rows = array.values.index_select(0, indices).to(column.type);
    if (column.role == Column::Role::Targets) {
      batch.targets = rows;
    } else if (column.role == Column::Role::LossField) {
      loss_fields.add(column.name, rows);
    } else if (has_one_input_) {
      batch.inputs = rows;
    } else {
      batch.fields.add(column.name, rows);
    }
  }
  if (!loss_fields.empty()) batch.fields.add(kLossFields, loss_fields);
  return batch;
}

std::string ArrayRows::identity() const {
  Digest digest;
  for (const Source& source : sources_) digest.add(source.array.values);
  return digest.text();
}

ArrayRows ArrayRows::without_inputs() const {
  ArrayRows rest = *this;
  std::erase_if(rest.sources_, [](const Source& source) { return source.column.role == Column::Role::Input; });
  return rest;
}

std::vector<int64_t> ArrayRows::labels() const {
  for (const auto& [column, array] : sources_) {
    if (column.classes == 0 || array.values.dim() > 1) continue;
    const at::Tensor labels = array.values.to(at::kLong).contiguous();
    return {labels.const_data_ptr<int64_t>(), labels.const_data_ptr<int64_t>() + size_};
  }
  return std::vector<int64_t>(size_);
}

std::unique_ptr<Samples> samples_of(ArrayRows rows, std::vector<int64_t> indices) {
  return std::make_unique<ArraySamples>(std::move(rows), std::move(indices));
}

std::vector<int64_t> row_numbers(int64_t first, int64_t count) {
  std::vector<int64_t> numbers(count);
  std::iota(numbers.begin(), numbers.end(), first);
  return numbers;
}

}  // namespace lockstep::jobs
