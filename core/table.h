#pragma once

#include <string>
#include <vector>

namespace lockstep::detail {

/// `value` with so many digits after the point.
std::string fixed(double value, int digits);

/// A line for each row, in aligned columns: the first `text_columns` to the left, and the others to the right. Cells
/// may hold any text, and rows may be short.
std::string format_table(const std::vector<std::vector<std::string>>& rows, size_t text_columns = 1);

}  // namespace lockstep::detail
