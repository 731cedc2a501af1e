#pragma once

#include <string>

#include <nlohmann/json.hpp>

#include <lockstep/formats/json.h>
#include <lockstep/trackers/tracker.h>

namespace lockstep::detail {

using Json = nlohmann::json;

inline Json json_of(const RunParameter& parameter) {
  return std::visit([](const auto& value) { return Json(value); }, parameter);
}

/// The object in `text`, or an empty one if it holds anything else.
inline Json json_object(std::string_view text) {
  Json parsed = Json::parse(text, nullptr, false);
  return parsed.is_object() ? parsed : Json::object();
}

/// The text at a JSON pointer such as "/run/id", or nothing.
inline std::string text_at(const Json& value, const std::string& pointer) {
  const Json::json_pointer place(pointer);
  return value.contains(place) && value.at(place).is_string() ? value.at(place).get<std::string>() : "";
}

/// A histogram as a trace of Plotly, which Visdom and ClearML draw with.
inline Json plotly_bars(const HistogramPoint& point) {
  Json centres = Json::array();
  for (size_t bin = 0; bin < point.counts.size(); ++bin)
    centres.push_back(point.edges[bin] / 2 + point.edges[bin + 1] / 2);
  return {{"type", "bar"}, {"x", centres}, {"y", point.counts}};
}

}  // namespace lockstep::detail
