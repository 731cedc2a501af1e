#include <lockstep/engine/dataflow/report.h>

#include <algorithm>
#include <cmath>
#include <span>

#include <nlohmann/json.hpp>

#include <lockstep/core/table.h>
#include <lockstep/core/text.h>

namespace lockstep {
namespace {

using detail::BatchCost;
using detail::concat;
using detail::fixed;
using Costs = std::span<const std::vector<BatchCost>>;

std::vector<double> column(Costs costs_by_rank, double BatchCost::* field) {
  std::vector<double> values;
  for (const auto& costs : costs_by_rank) {
    for (const BatchCost& cost : costs) values.push_back(cost.*field);
  }
  return values;
}

double total(Costs costs, double BatchCost::* field) {
  double sum = 0;
  for (const double value : column(costs, field)) sum += value;
  return sum;
}

/// Quantiles are interpolated between neighbours.
Spread spread_of(std::vector<double> values) {
  if (values.empty()) return {};
  std::ranges::sort(values);
  const auto quantile = [&](double share) {
    const double place = share * static_cast<double>(values.size() - 1);
    const auto below = static_cast<size_t>(place);
    return std::lerp(values[below], values[std::min(below + 1, values.size() - 1)], place - std::floor(place));
  };
  return {quantile(0.5), quantile(0.95), values.back()};
}

double busy_milliseconds(Costs one_rank) {
  return total(one_rank, &BatchCost::wait) + total(one_rank, &BatchCost::pin) + total(one_rank, &BatchCost::upload);
}

double per_second(double amount, double milliseconds) {
  return milliseconds > 0 ? amount * 1000 / milliseconds : 0;
}

DataflowFigures figures_of(Costs costs, bool with_pageable) {
  double busy = 0;
  double uploading = 0;
  for (size_t rank = 0; rank < costs.size(); ++rank) {
    busy = std::max(busy, busy_milliseconds(costs.subspan(rank, 1)));
    uploading = std::max(uploading, total(costs.subspan(rank, 1), &BatchCost::upload));
  }
  const double bytes = total(costs, &BatchCost::bytes);
  DataflowFigures figures{.batches_per_second = per_second(static_cast<double>(costs.front().size()), busy),
                          .samples_per_second = per_second(total(costs, &BatchCost::samples), busy),
                          .bytes_per_second = per_second(bytes, busy),
                          .wait = spread_of(column(costs, &BatchCost::wait)),
                          .pin = spread_of(column(costs, &BatchCost::pin)),
                          .upload = spread_of(column(costs, &BatchCost::upload)),
                          .upload_bytes_per_second = per_second(bytes, uploading)};
  if (with_pageable) figures.pageable_upload = spread_of(column(costs, &BatchCost::pageable_upload));
  return figures;
}

nlohmann::ordered_json json_of(const DataflowFigures& figures) {
  const auto spread = [](const Spread& times) {
    return nlohmann::ordered_json{{"median", times.median}, {"p95", times.p95}, {"max", times.max}};
  };
  nlohmann::ordered_json entry{{"batches_per_second", figures.batches_per_second},
                               {"samples_per_second", figures.samples_per_second},
                               {"bytes_per_second", figures.bytes_per_second},
                               {"wait_ms", spread(figures.wait)},
                               {"pin_ms", spread(figures.pin)},
                               {"upload_ms", spread(figures.upload)},
                               {"upload_bytes_per_second", figures.upload_bytes_per_second}};
  if (figures.pageable_upload) entry["pageable_upload_ms"] = spread(*figures.pageable_upload);
  return entry;
}

}  // namespace

DataflowReport detail::summarise_dataflow(const std::vector<std::vector<BatchCost>>& costs_by_rank, std::string timer,
                                          bool with_pageable) {
  const Costs costs(costs_by_rank);
  DataflowReport report{
      .iterations = std::ssize(costs.front()), .timer = std::move(timer), .overall = figures_of(costs, with_pageable)};
  for (size_t rank = 0; rank < costs.size(); ++rank) {
    report.ranks.push_back(figures_of(costs.subspan(rank, 1), with_pageable));
    if (busy_milliseconds(costs.subspan(rank, 1)) > busy_milliseconds(costs.subspan(report.slowest_rank, 1))) {
      report.slowest_rank = static_cast<int>(rank);
    }
  }
  return report;
}

std::string DataflowReport::table() const {
  const bool on_host = timer == "host";
  std::vector<std::vector<std::string>> rows{{"Rank", "Batches/s", "Samples/s", "MB/s", "Wait", "Upload"}};
  if (!on_host) rows[0].insert(rows[0].end(), {"Upload MB/s", "Pin"});
  if (overall.pageable_upload) rows[0].emplace_back("Pageable upload");
  const auto add_row = [&](const std::string& name, const DataflowFigures& figures) {
    const auto times = [](const Spread& spread) {
      return concat(fixed(spread.median, 3), " / ", fixed(spread.p95, 3), " / ", fixed(spread.max, 3));
    };
    auto& row = rows.emplace_back(
        std::vector{name, fixed(figures.batches_per_second, 1), fixed(figures.samples_per_second, 0),
                    fixed(figures.bytes_per_second / 1e6, 1), times(figures.wait), times(figures.upload)});
    if (!on_host) row.insert(row.end(), {fixed(figures.upload_bytes_per_second / 1e6, 0), times(figures.pin)});
    if (figures.pageable_upload) row.push_back(times(*figures.pageable_upload));
  };
  for (size_t rank = 0; rank < ranks.size(); ++rank) add_row(concat(rank), ranks[rank]);
  add_row("All", overall);
  return concat("Dataflow over ", iterations, iterations == 1 ? " batch" : " batches",
                ". Times are the median / 95th percentile / maximum, in ms.\n", detail::format_table(rows),
                "Uploads were timed by ", on_host ? "the host clock, not by a GPU's events" : timer + " events",
                ". The slowest rank is rank ", slowest_rank, '.');
}

std::string DataflowReport::json() const {
  nlohmann::ordered_json report{{"iterations", iterations},
                                {"timer", timer},
                                {"slowest_rank", slowest_rank},
                                {"overall", json_of(overall)},
                                {"ranks", nlohmann::ordered_json::array()}};
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    report["ranks"].push_back({{"rank", rank}});
    report["ranks"].back().update(json_of(ranks[rank]));
  }
  return report.dump(2) + '\n';
}

}  // namespace lockstep
