#pragma once

#include <optional>
#include <span>
#include <vector>

#include <lockstep/models/rewrites/links.h>
#include <lockstep/models/rewrites/mask_layout.h>

namespace lockstep::detail::exported {

/// A mask that is the conjunction of comparisons between an integer of each key and one of each query, such as "in the
/// same sample" and "not later". Where the keys' integers are in order, a search finds what each query sees, at a cost
/// that does not grow with the square of the length.
class MaskTerms {
 public:
  /// Nothing, if the graph makes the mask in another way.
  static std::optional<MaskTerms> of(ValueId mask, const Links& links);

  /// The values that `layout` needs. None has a number for each pair of tokens.
  [[nodiscard]] std::vector<ValueId> operands() const;

  /// From those values on the host. It is unknown if they do not tell.
  [[nodiscard]] MaskLayout layout(std::span<const c10::IValue> values) const;

  /// Whether a key is seen if its integer is below, equal to, or above the query's.
  struct Relation {
    bool below, equal, above;
  };

 private:
  struct Comparison {
    ValueId of_keys, of_queries;
    Relation relation;
  };

  bool add(const Operand& term, const Links& links);

  /// Those for equality come first, since positions are in order only within a sample.
  std::vector<Comparison> comparisons_;

  /// Other terms, such as for padding, which must hide nothing.
  std::vector<ValueId> flags_;
};

}  // namespace lockstep::detail::exported
