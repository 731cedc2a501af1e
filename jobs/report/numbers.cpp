#include <lockstep/jobs/report/numbers.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>

namespace lockstep::jobs {
namespace {

constexpr const char* kNoNumber = "–";

std::string digits_of(double value, std::chars_format format, int precision) {
  std::array<char, 320> text{};
  return {text.data(), std::to_chars(text.data(), text.data() + text.size(), value, format, precision).ptr};
}

}  // namespace

std::string significant(double value, int digits) {
  if (!std::isfinite(value)) return kNoNumber;
  if (value == 0) return "0";
  const std::string scientific = digits_of(value, std::chars_format::scientific, digits - 1);
  const int exponent = std::stoi(scientific.substr(scientific.find('e') + 1));
  if (exponent >= -3 && exponent < 6)
    return digits_of(value, std::chars_format::general, std::max(digits, exponent + 1));
  return significant(value / std::pow(10.0, exponent), digits) + 'e' + std::to_string(exponent);
}

std::string grouped(double count) {
  if (!std::isfinite(count)) return kNoNumber;
  std::string text = digits_of(count, std::chars_format::fixed, 0);
  for (size_t end = text.size(); end > 3; end -= 3) text.insert(end - 3, ",");
  return text;
}

std::string percentage(double share) {
  if (!std::isfinite(share)) return kNoNumber;
  if (share > 0 && share < 0.0005) return "<0.1%";
  return digits_of(100 * (share < 1 ? std::min(share, 0.999) : share), std::chars_format::fixed, 1) + '%';
}

std::string time_span(double seconds) {
  if (!std::isfinite(seconds)) return kNoNumber;
  if (seconds < 60) return digits_of(seconds, std::chars_format::fixed, seconds < 1 ? 2 : 1) + " s";
  const auto whole = std::lround(seconds);
  if (whole < 3600) return std::to_string(whole / 60) + " min " + std::to_string(whole % 60) + " s";
  return std::to_string(whole / 3600) + " h " + std::to_string(whole / 60 % 60) + " min";
}

}  // namespace lockstep::jobs
