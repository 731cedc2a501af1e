#include <lockstep/jobs/command/values.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <iomanip>

#include <lockstep/core/environment.h>
#include <lockstep/core/error.h>

namespace lockstep::jobs {
namespace {

namespace fs = std::filesystem;

/// The samples in a piece under `exact=true`.
constexpr int64_t kUsualPieceSize = 8;

std::optional<double> finite_number_in(std::string text) {
  if (text.starts_with('_') || text.ends_with('_')) return std::nullopt;
  std::erase(text, '_');
  double number = 0;
  const char* const end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data() + (text.starts_with('+') ? 1 : 0), end, number);
  return error == std::errc() && stop == end && std::isfinite(number) ? std::optional(number) : std::nullopt;
}

double number_for(const Key& key, const std::string& text) {
  const bool is_whole = key.kind == Key::Kind::Whole;
  const std::optional<double> number = finite_number_in(text);
  if (number && *number >= key.least && *number <= key.most && (!is_whole || *number == std::trunc(*number)))
    return *number;
  const bool tells_most = key.most < 1e6 || number > key.most;
  throw Error("it must be ", key.choices.empty() ? "" : detail::join(key.choices) + " or ",
              is_whole ? "a whole number" : "a number", " from ", key.least,
              tells_most ? detail::concat(std::setprecision(16), " to ", key.most) : " up");
}

/// Its folders are real ones, so that ".." is right behind a link. Its last name stays, which may tell a file's kind.
std::string full_path_of(const Setting& setting) {
  fs::path path = setting.folder / setting.text;
  if (setting.text == "~" || setting.text.starts_with("~/")) {
    const auto home = detail::process_variable("HOME");
    if (!home) throw Error("it starts with ~, but the variable HOME is not set");
    path = *home + setting.text.substr(1);
  }
  path = fs::absolute(path);
  while (path.has_relative_path() && (path.filename().empty() || path.filename() == ".")) path = path.parent_path();
  std::error_code error;
  path = path.filename() == ".." ? fs::weakly_canonical(path, error)
                                 : fs::weakly_canonical(path.parent_path(), error) / path.filename();
  if (error) throw Error("that path cannot be followed: ", error.message());
  return path.filename().empty() ? path.parent_path() : path;
}

bool is_meant_as_path(const Setting& setting) {
  const fs::path file = file_part(setting.text);
  std::error_code unknown;
  return setting.text.find_first_of("./~") == 0 || file.extension() == ".py" || file.extension() == ".pt2" ||
         fs::exists(setting.folder / file, unknown);
}

Json value_of_kind(const Key& key, const Setting& setting) {
  const std::string& text = setting.text;
  switch (key.kind) {
    case Key::Kind::Flag:
      if (const auto truth = truth_of(text); truth || text == "0" || text == "1") return truth.value_or(text == "1");
      throw Error("it must be true or false");
    case Key::Kind::Whole:
      if (const auto truth = truth_of(text); truth && key.name == "exact") return *truth ? kUsualPieceSize : 0;
      return static_cast<int64_t>(number_for(key, text));
    case Key::Kind::Number:
      return number_for(key, text);
    case Key::Kind::Path:
      return full_path_of(setting);
    case Key::Kind::PathOrShare:
      if (const double share = finite_number_in(text).value_or(0); share > 0 && share < 1) return share;
      if (text.find_first_not_of("0123456789.%-") == std::string::npos && !is_meant_as_path(setting))
        throw Error("a share must be above 0 and below 1, such as 0.2");
      return full_path_of(setting);
    case Key::Kind::NameOrPath:
      if (is_meant_as_path(setting)) return full_path_of(setting);
      [[fallthrough]];
    case Key::Kind::Text:
      if (key.choices.empty()) return text;
  }
  throw Error("it must be one of ", detail::join(key.choices), key.kind == Key::Kind::Text ? "" : ", or a file");
}

}  // namespace

Json value_for(const Key& key, const Setting& setting) {
  if (setting.is_null || (setting.text.empty() && key.kind != Key::Kind::Text))
    throw Error("it has no value. Give it one, or leave the key out");
  if (setting.is_list && key.kind != Key::Kind::Text) throw Error("it takes a single value, not a list");
  if (setting.text.find('\0') != std::string::npos) throw Error("it has a zero byte");
  if (std::ranges::count(key.choices, setting.text) > 0) return setting.text;
  Json value = value_of_kind(key, setting);
  try {
    static_cast<void>(value.dump());
  } catch (const Json::type_error&) {
    throw Error("it is not UTF-8. Save the job file as that, or rename what the path leads through");
  }
  return value;
}

std::optional<bool> truth_of(std::string text) {
  for (char& letter : text) letter = static_cast<char>(std::tolower(static_cast<uint8_t>(letter)));
  if (text == "true" || text == "yes" || text == "on") return true;
  if (text == "false" || text == "no" || text == "off") return false;
  return std::nullopt;
}

bool is_path_value(const Key& key, const Json& value) {
  return key.kind != Key::Kind::Text && value.is_string() && value.get_ref<const std::string&>().starts_with('/');
}

fs::path file_part(const std::string& path) {
  const size_t end = path.rfind(".py:");
  return end == std::string::npos || path.find('/', end) != std::string::npos ? path : path.substr(0, end + 3);
}

}  // namespace lockstep::jobs
