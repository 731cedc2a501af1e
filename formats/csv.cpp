#include <lockstep/formats/csv.h>

namespace lockstep {

std::string csv_cell(std::string_view text) {
  // Some spreadsheets drop leading spaces before they look for a formula, and some split cells at ';' or a tab.
  const size_t first = text.find_first_not_of(' ');
  const bool is_formula = first != std::string_view::npos && text.find_first_of("=+-@\t\r\n", first) == first;
  if (!is_formula && text.find_first_of(",;\"\t\r\n") == std::string_view::npos) return std::string(text);

  std::string cell = is_formula ? "\"'" : "\"";
  for (const char character : text) cell.append(character == '"' ? 2 : 1, character);
  return cell + '"';
}

}  // namespace lockstep
