#pragma once

#include <map>
#include <string>
#include <vector>

#include <lockstep/core/error.h>
#include <lockstep/formats/safetensors.h>

namespace lockstep::detail {

/// Named tensors that combine in any order, so that those of all batches and ranks give one process's result. Sums on
/// the host keep what rounding takes from them, so no order shows in their bits. A GPU would have to be waited for to
/// learn how much there is to keep, so there they are plain sums of float64.
class Totals {
 public:
  enum class Kind : uint8_t {
    Sum,
    Least,
    Greatest,
    Rows,
    Moments,  ///< A count, a mean, and the sum of the squared distances from that.

    // All three are rows, which reading folds into the others.
    Residues,      ///< What rounding has taken from the sum of that name.
    PieceMoments,  ///< Each piece's, not yet combined.
    RowOrder,      ///< For each row of that name, a number by which to sort.
  };

  /// Does not wait for a GPU. Rows keep their type, and the rest becomes float64.
  void put(Kind kind, const std::string& name, const at::Tensor& amount);

  /// The same for a piece that any rank might have had, so that its place among them cannot show. A sum is brought to
  /// the host, and rows and moments are sorted before they are read, rows by `order`.
  void put_piece(Kind kind, const std::string& name, const at::Tensor& amount, uint64_t order);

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
  void add_exactly(const std::string& name, at::Tensor& sum, const at::Tensor& amount);

  /// Only rows have several parts.
  std::map<std::string, std::vector<at::Tensor>> entries_;
};

}  // namespace lockstep::detail
