#include <lockstep/core/table.h>

#include <algorithm>
#include <iomanip>

#include <lockstep/core/text.h>

namespace lockstep::detail {
namespace {

/// In UTF-8 characters.
size_t width_of(const std::string& text) {
  return std::ranges::count_if(text, [](char byte) { return (static_cast<unsigned char>(byte) & 0xC0U) != 0x80U; });
}

}  // namespace

std::string fixed(double value, int digits) {
  return concat(std::fixed, std::setprecision(digits), value);
}

std::string format_table(const std::vector<std::vector<std::string>>& rows, size_t text_columns) {
  std::vector<size_t> widths;
  for (const auto& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], width_of(printable(row[i])));
  }
  std::string table;
  for (const auto& row : rows) {
    std::string line;
    for (size_t i = 0; i < row.size(); ++i) {
      const std::string cell = printable(row[i]);
      const std::string padding(widths[i] - width_of(cell), ' ');
      line += concat(i > 0 ? "   " : "", i < text_columns ? cell + padding : padding + cell);
    }
    table += line.substr(0, line.find_last_not_of(' ') + 1) + '\n';
  }
  return table;
}

}  // namespace lockstep::detail
