#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <variant>

#include <lockstep/trackers/tracker.h>

namespace lockstep::detail {

/// One thing that was logged.
using Record = std::variant<ScalarPoint, HistogramPoint, RunParameters>;

/// The name of a point. Parameters have none.
std::string_view series_of(const Record& record);

/// The shortest text that reads back as `value`, or "NaN", "Infinity" or "-Infinity".
std::string number_text(double value);

/// `number_text` as JSON, which has the three words only as strings.
std::string json_number(double value);

std::string json_string(std::string_view text);

/// As Python would print it, which is what the trackers' own clients show.
std::string parameter_text(const RunParameter& value);

/// The record as a line of JSON, with its newline. docs/reference.md has the format.
std::string json_line(const ScalarPoint& point);
std::string json_line(const HistogramPoint& point);
std::string json_line(const RunParameters& parameters);
std::string json_line(const Record& record);

/// Of one such line. Nothing if it is damaged.
std::optional<Record> parse_record(std::string_view text);

/// Counts the finite `values` into bins of equal width, from the least to the greatest. Returns how many they are.
size_t fill_histogram(HistogramPoint& point, std::span<const double> values);

}  // namespace lockstep::detail
