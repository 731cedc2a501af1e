#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

#include <lockstep/models/exported/schema.h>

namespace lockstep::detail::exported {

/// One of the inputs that a caller gives.
struct UserInput {
  std::string path;
  size_t place;  ///< Among the graph's inputs.

  /// An integer is given as a tensor of no dimensions, and has its value as its one size.
  bool is_integer = false;
  TensorMeta meta;
};

/// What export assumed of the inputs. On others, a graph could take a branch that the model would not.
class InputCheck {
 public:
  InputCheck() = default;

  /// `program` is an ExportedProgram's JSON. Throws if it has a condition that could not be checked.
  InputCheck(std::vector<UserInput> inputs, const Json& program);

  [[nodiscard]] const std::vector<UserInput>& inputs() const { return inputs_; }

  /// The batch size, if the first input's was exported as fixed.
  [[nodiscard]] std::optional<int64_t> fixed_rows() const;

  /// Throws unless the graph holds for `tensors`. It widens integers and booleans to the type that is wanted, and
  /// brings those that stand for Python's integers to the host.
  Sizes check(std::span<at::Tensor> tensors) const;

  /// Throws if no batch of so many rows could pass. The result has the sizes that follow from that number.
  [[nodiscard]] Sizes check_rows(int64_t rows) const;

  /// Zeros of the example's shapes, but for the number of rows.
  [[nodiscard]] std::vector<at::Tensor> zeros(int64_t rows, at::Device device) const;

 private:
  struct Range {
    int64_t least = 0;
    int64_t most = INT64_MAX;
  };

  struct Guard {
    std::string text;
    Expression condition;
  };

  /// One size of one input, as a call has it.
  struct Extent {
    const UserInput& input;
    size_t dimension;
    int64_t actual;
  };

  [[nodiscard]] const UserInput* first_with_rows() const;
  [[nodiscard]] bool has_rows(const UserInput& input) const;
  [[nodiscard]] Sizes check_extents(const std::vector<Extent>& extents) const;
  void check_extent(const Extent& extent, Sizes& sizes) const;

  std::vector<UserInput> inputs_;
  std::map<std::string, Range> ranges_;
  std::vector<Guard> guards_;

  /// The variables that guards call by other names than the inputs have here.
  std::map<std::string, std::string> synonyms_;
};

}  // namespace lockstep::detail::exported
