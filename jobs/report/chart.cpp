#include <lockstep/jobs/report/chart.h>

#include <algorithm>
#include <cmath>

#include <lockstep/jobs/report/numbers.h>

namespace lockstep::jobs {
namespace {

/// The least of 1, 2 or 5 times a power of ten that cuts `span` into five parts at most.
double tick_spacing(double span) {
  const double power = std::pow(10.0, std::floor(std::log10(span / 5)));
  for (const double factor : {1, 2, 5})
    if (span <= 5 * factor * power) return factor * power;
  return 10 * power;
}

/// Runs from tick to tick, and holds all of some finite values.
class ValueAxis {
 public:
  ValueAxis(const std::vector<double>& values, bool may_be_logarithmic) {
    auto [low, high] = std::ranges::minmax(values);
    is_logarithmic_ = may_be_logarithmic && low > 0 && high > 50 * low;
    // Labels could not tell such values apart.
    if (high - low <= 1e-3 * std::abs(high)) {
      low = std::min(low, 0.0);
      high = low == 0 && high == 0 ? 1 : std::max(high, 0.0);
    }
    spacing_ = tick_spacing(scaled(high) - scaled(low));
    if (is_logarithmic_) spacing_ = std::max(spacing_, 1.0);
    constexpr double kRounding = 1e-6;
    first_ = std::lround(std::floor(scaled(low) / spacing_ + kRounding));
    last_ = std::lround(std::ceil(scaled(high) / spacing_ - kRounding));
  }

  [[nodiscard]] bool is_logarithmic() const { return is_logarithmic_; }

  [[nodiscard]] std::vector<double> ticks() const {
    std::vector<double> ticks;
    for (auto tick = first_; tick <= last_; ++tick) {
      const double place = static_cast<double>(tick) * spacing_;
      ticks.push_back(is_logarithmic_ ? std::pow(10.0, place) : place);
    }
    return ticks;
  }

  /// From 0 at the top to 1 at the bottom.
  [[nodiscard]] double depth(double value) const {
    return (static_cast<double>(last_) - scaled(value) / spacing_) / static_cast<double>(last_ - first_);
  }

 private:
  [[nodiscard]] double scaled(double value) const { return is_logarithmic_ ? std::log10(value) : value; }

  bool is_logarithmic_;
  double spacing_;
  long first_;
  long last_;
};

/// Places are in percent of the plot's width and height.
class Plot {
 public:
  Plot(const Chart& chart, const ValueAxis& axis) : chart_(chart), axis_(axis) {}

  [[nodiscard]] Html grid() const {
    Html grid;
    for (const double tick : axis_.ticks())
      grid += html(R"(<line x2="100%" y1="{}%" y2="{}%"/><text class="value" x="-8" y="{}%">{}{}</text>)", y(tick),
                   y(tick), y(tick), significant(tick, 5), chart_.unit);
    const auto spacing = std::max(1L, std::lround(tick_spacing(last_step())));
    for (long tick = 0; tick <= std::lround(last_step()); tick += spacing) {
      const auto step = static_cast<double>(tick);
      grid += html(R"(<text class="step" x="{}%" y="100%" dy="18">{}</text>)", x(step), grouped(step));
    }
    if (std::isfinite(chart_.best_step))
      grid += html(R"(<line class="best" x1="{}%" x2="{}%" y2="100%"/>)", x(chart_.best_step), x(chart_.best_step));
    return grid;
  }

  [[nodiscard]] Html curve(const ChartLine& line) const {
    constexpr size_t kMostDots = 25;
    const auto& points = line.points;
    const auto is_drawn = [&](size_t index) { return index < points.size() && std::isfinite(points[index].value); };
    Html path;
    Html dots;
    for (size_t index = 0; index < points.size(); ++index) {
      if (!is_drawn(index)) continue;
      const auto [step, value] = points[index];
      const bool is_joined = index > 0 && is_drawn(index - 1);
      path += html("{}{} {}", is_joined ? "L" : "M", x(step), y(value));
      if (points.size() <= kMostDots || (!is_joined && !is_drawn(index + 1)))
        dots += html(R"(<circle cx="{}%" cy="{}%" r="3"><title>Step {}: {}{}</title></circle>)", x(step), y(value),
                     grouped(step), significant(value), chart_.unit);
    }
    return html(R"(<g class="{}"><svg viewBox="0 0 100 100" preserveAspectRatio="none"><path d="{}"/></svg>{}</g>)",
                line.name, path, dots);
  }

 private:
  static std::string coordinate(double share) { return significant(std::round(1e4 * share) / 100); }

  [[nodiscard]] double last_step() const { return std::max(1.0, chart_.last_step); }
  [[nodiscard]] std::string x(double step) const { return coordinate(step / last_step()); }
  [[nodiscard]] std::string y(double value) const { return coordinate(axis_.depth(value)); }

  const Chart& chart_;
  const ValueAxis& axis_;
};

}  // namespace

Html draw_chart(const Chart& chart) {
  std::vector<double> values;
  Html legend;
  for (const ChartLine& line : chart.lines) {
    for (const auto& point : line.points)
      if (std::isfinite(point.value)) values.push_back(point.value);
    legend += html(R"( <span class="key {}">{}</span>)", line.name, line.name);
  }
  if (values.empty()) return {};

  const ValueAxis axis(values, chart.may_be_logarithmic);
  const Plot plot(chart, axis);
  Html drawing = plot.grid();
  for (const ChartLine& line : chart.lines) drawing += plot.curve(line);
  return html(R"(<figure class="chart"><figcaption><b>{}{}</b>{}</figcaption>
<svg role="img" aria-label="{} by step">{}</svg></figure>
)",
              chart.title, axis.is_logarithmic() ? " (log scale)" : "", legend, chart.title, drawing);
}

}  // namespace lockstep::jobs
