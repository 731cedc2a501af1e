#pragma once

#include <map>
#include <string>
#include <vector>

#include <lockstep/core/error.h>
#include <lockstep/formats/safetensors.h>

namespace lockstep::detail {

/// Named tensors that combine in any order, so that those of all batches and ranks give one process's result. Once they
/// have taken in a piece of exact mode, they give its very bits, and wait for a GPU.
class Totals {
 public:
  enum class Kind : uint8_t {
    Sum,
    Least,
    Greatest,
    Rows,
    Moments,  ///< A count, a mean, and the sum of the squared distances from that.

    // For exact mode. All three are rows.
    Residues,      ///< What rounding has taken from the sum of that name.
    PieceMoments,  ///< Each piece's, not yet combined.
    RowOrder,      ///< For each row of that name, a number by which to sort.
  };

  /// Waits for a GPU only in exact mode. Rows keep their type, and the rest becomes float64.
  void put(Kind kind, const std::string& name, const at::Tensor& amount);

  /// Adds 1 to a sum of this shape at each of the flat `places` for which `holds` is true. It works in place, so its
  /// cost does not grow with the shape.
  void count_at(const std::string& name, at::IntArrayRef shape, const at::Tensor& places, const at::Tensor& holds);

  /// Notes the elements of `values` at which `is_wrong` holds. `rule` says what they should be.
  void put_violations(const std::string& rule, const at::Tensor& values, const at::Tensor& is_wrong);

  /// Combines what `saved` gave, of other batches or ranks, with these.
  void absorb(const TensorMap& saved);

  [[nodiscard]] bool empty() const { return entries_.empty(); }

  /// Copies on the CPU, under keys that tell each one's kind. A sum's key is its name.
  [[nodiscard]] TensorMap saved() const;

  /// On the CPU, under their names and without the violations.
  [[nodiscard]] TensorMap values() const;

  /// A description of the first rule that was broken in `saved`, or an empty text.
  static std::string find_violation(const TensorMap& saved);

 private:
  void add_exactly(const std::string& name, at::Tensor& sum, at::Tensor amount);

  /// Only rows have several pieces.
  std::map<std::string, std::vector<at::Tensor>> entries_;
  bool is_exact_ = false;
};

}  // namespace lockstep::detail
