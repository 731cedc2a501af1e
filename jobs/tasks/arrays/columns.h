#pragma once

// How the user's arrays become batches.

#include <string>
#include <vector>

#include <lockstep/jobs/task.h>
#include <lockstep/jobs/tasks/arrays/array_files.h>

namespace lockstep::jobs {

/// A tensor of each batch.
struct Column {
  enum class Role : uint8_t { Input, Targets, LossField };

  Role role;
  std::string name;   ///< What the model or the loss calls it.
  std::string array;  ///< What the training data calls it.
  at::ScalarType type;

  /// -1 for the rows, and for any other size that may vary.
  std::vector<int64_t> shape;

  /// Who needs it so, such as "the model's input 'x'".
  std::string taker;

  /// How many there are, if it holds their labels.
  int64_t classes = 0;

  /// Whether only the loss depends on it.
  bool is_for_loss = false;
};

void to_json(Json& json, const Column& column);
void from_json(const Json& json, Column& column);

/// Such as "[N, 3, any]".
std::string shape_text(const std::vector<int64_t>& shape);

/// A view of `values` in that shape, which may add and drop dimensions of size 1. Undefined if there is none.
at::Tensor in_shape(const at::Tensor& values, const std::vector<int64_t>& shape);

/// Gives the columns the names that their arrays have here. If the model has one input, then that is any lone array
/// which nothing else takes.
std::vector<Column> with_lone_input(std::vector<Column> columns, const Arrays& arrays);

/// A dataset of mapped arrays, whose rows are converted as they are fetched.
class ArrayRows {
 public:
  struct Source {
    Column column;
    Array array;  ///< In the column's shape, and in the file's type.
  };

  /// Throws if an array is missing, or has another shape. Without `is_labelled` it leaves out what only the loss needs,
  /// and gives zeros to a model that asks for that.
  ArrayRows(const std::vector<Column>& columns, const Arrays& arrays, bool is_labelled);

  [[nodiscard]] int64_t size() const { return size_; }
  [[nodiscard]] Batch fetch(const BatchRequest& request) const;
  [[nodiscard]] std::string identity() const;

  [[nodiscard]] const std::vector<Source>& sources() const { return sources_; }
  [[nodiscard]] ArrayRows without_inputs() const;

  /// A class for each row, which is 0 if the targets are something else.
  [[nodiscard]] std::vector<int64_t> labels() const;

 private:
  int64_t size_;
  std::vector<Source> sources_;
  bool has_one_input_;
};

/// Those of `rows` at these indices.
std::unique_ptr<Samples> samples_of(ArrayRows rows, std::vector<int64_t> indices);

/// `count` numbers from `first` on.
std::vector<int64_t> row_numbers(int64_t first, int64_t count);

}  // namespace lockstep::jobs
