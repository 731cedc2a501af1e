#pragma once

#include <string>
#include <string_view>

namespace lockstep {

/// `text` as one cell of a CSV file, quoted as RFC 4180 asks. Text that a spreadsheet would run as a formula gets a
/// leading apostrophe, so write numbers without this.
std::string csv_cell(std::string_view text);

}  // namespace lockstep
