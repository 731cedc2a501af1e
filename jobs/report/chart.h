#pragma once

#include <string>
#include <vector>

#include <lockstep/jobs/report/html.h>

namespace lockstep::jobs {

/// Values by step. One that is not finite leaves a gap.
struct ChartLine {
  struct Point {
    double step;
    double value;
  };

  /// For the legend, and the class that gives it its colour.
  std::string name;
  std::vector<Point> points;
};

struct Chart {
  std::string title;
  std::vector<ChartLine> lines;
  double last_step;
  double best_step;
  std::string unit = {};

  /// Whether values that span decades get a logarithmic axis.
  bool may_be_logarithmic = false;
};

/// A figure that fills any width, while its labels keep their size.
Html draw_chart(const Chart& chart);

}  // namespace lockstep::jobs
