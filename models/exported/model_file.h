#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include <lockstep/models/exported/program.h>
#include <lockstep/models/exported_model.h>

namespace lockstep::detail::exported {

/// All that a `.pt2` file holds, ready to run unless there are `problems`.
struct ModelFile {
  /// They share the model's tensors.
  Program training;
  Program evaluation;

  /// Those in Python's `state_dict` that the graph does not take, which have to go back to Python all the same.
  std::vector<HeldInput> unused;

  /// Whether `evaluation` was exported too, and not derived from `training`.
  bool has_evaluation_graph = false;

  /// Why `evaluation` cannot be used, as in "draws random numbers in …". Empty if it can.
  std::string evaluation_obstacle;

  /// A node that a stock export has in evaluation mode, so that training would not be Python's. Empty if there is none.
  std::string part_in_evaluation;

  bool has_synchronized_batch_norm = false;

  /// See `graph_digest`. It is the training graph's, and empty without the tensors' values.
  std::string digest;

  /// What this build cannot run.
  std::vector<std::string> problems;

  /// What a user who trains it should know.
  std::vector<std::string> cautions;
};

/// Throws an Error that names the file if it is damaged, or not such a file. See `read_tensors` for `with_values`.
ModelFile read_model_file(const std::filesystem::path& path, const ExportedModelOptions& options, bool with_values);

}  // namespace lockstep::detail::exported
