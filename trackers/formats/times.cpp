#include <lockstep/trackers/formats/times.h>

#include <array>
#include <chrono>
#include <cmath>
#include <ctime>

namespace lockstep::detail {

double wall_time() {
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  return static_cast<double>(std::chrono::duration_cast<std::chrono::microseconds>(now).count()) / 1e6;
}

std::string format_time(double time, const char* pattern) {
  const auto seconds = static_cast<std::time_t>(time);
  std::tm parts{};
  gmtime_r(&seconds, &parts);
  std::array<char, 64> text{};
  return {text.data(), std::strftime(text.data(), text.size(), pattern, &parts)};
}

std::string precise_time(double time) {
  const auto microseconds = static_cast<int>((time - std::floor(time)) * 1e6);
  return format_time(time, "%Y-%m-%d %H:%M:%S.") + std::to_string(1'000'000 + microseconds).substr(1) + "+00:00";
}

}  // namespace lockstep::detail
