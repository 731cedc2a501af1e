#include <lockstep/trackers/formats/record.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>

#include <lockstep/trackers/formats/json.h>

namespace lockstep {

std::string_view to_string(RunStatus status) {
  return std::array{"finished", "failed", "stopped"}.at(static_cast<size_t>(status));
}

namespace detail {
namespace {

/// Scalars are many, and some are written by the training thread, so their lines are not built as Json.
template <class Point>
std::string line_start(const char* kind, const Point& point) {
  return std::string(R"({"kind":")") + kind + R"(","name":)" + json_string(point.name) + R"(,"step":)" +
         std::to_string(point.step) + R"(,"time":)" + number_text(point.time);
}

double read_number(const Json& value) {
  if (!value.is_string()) return value.get<double>();
  if (value == "NaN") return NAN;
  return value == "Infinity" ? INFINITY : -INFINITY;
}

RunParameter read_parameter(const Json& value) {
  if (value.is_boolean()) return value.get<bool>();
  if (value.is_number_integer()) return value.get<int64_t>();
  if (value.is_number()) return value.get<double>();
  return value.get<std::string>();
}

}  // namespace

std::string_view series_of(const Record& record) {
  if (const auto* point = std::get_if<ScalarPoint>(&record)) return point->name;
  if (const auto* point = std::get_if<HistogramPoint>(&record)) return point->name;
  return {};
}

std::string number_text(double value) {
  if (std::isnan(value)) return "NaN";
  if (std::isinf(value)) return value > 0 ? "Infinity" : "-Infinity";
  std::array<char, 32> buffer{};
  std::string text(buffer.data(), std::to_chars(buffer.data(), buffer.data() + buffer.size(), value).ptr);
  return text.find_first_of(".e") == std::string::npos ? text + ".0" : text;
}

std::string json_number(double value) {
  return std::isfinite(value) ? number_text(value) : '"' + number_text(value) + '"';
}

std::string json_string(std::string_view text) {
  const auto is_plain = [](char byte) { return byte >= ' ' && byte <= '~' && byte != '"' && byte != '\\'; };
  return std::ranges::all_of(text, is_plain) ? '"' + std::string(text) + '"' : json_text(text);
}

std::string parameter_text(const RunParameter& value) {
  if (const auto* flag = std::get_if<bool>(&value)) return *flag ? "True" : "False";
  if (const auto* integer = std::get_if<int64_t>(&value)) return std::to_string(*integer);
  if (const auto* real = std::get_if<double>(&value)) return number_text(*real);
  return std::get<std::string>(value);
}

std::string json_line(const ScalarPoint& point) {
  return line_start("scalar", point) + R"(,"value":)" + json_number(point.value) + "}\n";
}

std::string json_line(const HistogramPoint& point) {
  return concat(line_start("histogram", point), R"(,"edges":)", json_text(point.edges), R"(,"counts":)",
                json_text(point.counts), R"(,"sum":)", json_number(point.sum), R"(,"sum_of_squares":)",
                json_number(point.sum_of_squares), "}\n");
}

std::string json_line(const RunParameters& parameters) {
  Json values = Json::object();
  for (const auto& [name, value] : parameters) values[name] = json_of(value);
  return json_text({{"kind", "parameters"}, {"values", values}}) + '\n';
}

std::string json_line(const Record& record) {
  return std::visit([](const auto& held) { return json_line(held); }, record);
}

std::optional<Record> parse_record(std::string_view text) try {
  const Json line = Json::parse(text);
  if (line.at("kind") == "parameters") {
    RunParameters parameters;
    for (const auto& [name, value] : line.at("values").items()) parameters[name] = read_parameter(value);
    return parameters;
  }
  if (line.at("kind") == "scalar")
    return ScalarPoint{line.at("name"), line.at("step"), line.at("time"), read_number(line.at("value"))};
  HistogramPoint point{line.at("name"),
                       line.at("step"),
                       line.at("time"),
                       line.at("edges"),
                       line.at("counts"),
                       read_number(line.at("sum")),
                       read_number(line.at("sum_of_squares"))};
  if (point.edges.size() != point.counts.size() + 1) return std::nullopt;
  return point;
} catch (const Json::exception&) {
  return std::nullopt;
}

size_t fill_histogram(HistogramPoint& point, std::span<const double> values) {
  constexpr size_t kBins = 64;
  double least = INFINITY;
  double greatest = -INFINITY;
  size_t counted = 0;
  for (const double value : values) {
    if (!std::isfinite(value)) continue;
    least = std::min(least, value);
    greatest = std::max(greatest, value);
    point.sum += value;
    point.sum_of_squares += value * value;
    ++counted;
  }
  if (counted == 0) return 0;

  // Dividing first keeps the widest range finite.
  const double width = greatest / kBins - least / kBins;
  const size_t bins = width > 0 ? kBins : 1;
  for (size_t edge = 0; edge <= bins; ++edge)
    point.edges.push_back(std::lerp(least, greatest, static_cast<double>(edge) / static_cast<double>(bins)));
  point.counts.assign(bins, 0);
  for (const double value : values) {
    if (!std::isfinite(value)) continue;
    const double position = width > 0 ? (value / kBins - least / kBins) / width * kBins : 0;
    ++point.counts[std::min(static_cast<size_t>(position), bins - 1)];
  }
  return counted;
}

}  // namespace detail
}  // namespace lockstep
