#pragma once

#include <optional>
#include <set>
#include <string>

#include <lockstep/models/exported/input_check.h>

namespace lockstep::detail::exported {

/// Which of a graph's sizes count the batch's rows, by the symbols that export gave them.
class RowSizes {
 public:
  static constexpr int64_t kNoRows = -1;

  /// For rows along several dimensions, or a size such as one less than the rows.
  static constexpr int64_t kTangled = -2;

  explicit RowSizes(const InputCheck& check);

  /// The dimension that grows in proportion to the rows, as one that a mask selects does too. A fixed batch size has no
  /// symbol, so in what is `made_from_rows` the first multiple of it is taken.
  [[nodiscard]] int64_t dimension_in(const TensorMeta& meta, bool made_from_rows) const;

  /// Whether it follows from the inputs' sizes.
  [[nodiscard]] bool is_known(const Size& size) const;
  [[nodiscard]] bool are_known(const TensorMeta& meta) const;

  [[nodiscard]] bool is_batch_fixed() const { return fixed_rows_.has_value(); }

 private:
  /// By how much it grows when the rows double. 0 if that is no whole number.
  [[nodiscard]] int64_t growth_of(const Size& size) const;

  std::set<std::string> symbols_;
  std::set<std::string> row_symbols_;
  std::optional<int64_t> fixed_rows_;
};

}  // namespace lockstep::detail::exported
