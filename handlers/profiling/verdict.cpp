#include <lockstep/handlers/profiling/verdict.h>

#include <algorithm>
#include <array>
#include <utility>

#include <lockstep/core/table.h>
#include <lockstep/core/text.h>

namespace lockstep::detail {
namespace {

struct Category {
  double TimeShares::* share;
  const char* name;
  const char* advice;
};

constexpr std::array kCategories{
    Category{&TimeShares::data, "data", "Give the DataLoader more workers, or make its samples cheaper."},
    Category{&TimeShares::compute, "compute", ""},
    Category{&TimeShares::communication, "communication", "Try larger batches, accumulation or gradient compression."},
    Category{&TimeShares::waiting, "waiting", "The ranks' iterations vary in length."},
    Category{&TimeShares::handlers, "handlers", "HandlersTimeProfiler shows which."}};

constexpr double kLeastWaiting = 0.05;
constexpr double kLeastBlame = 2.0 / 3;
constexpr size_t kMostRanksShown = 16;

TimeShares shares_of(TimeShares seconds) {
  double total = 0;
  for (const Category& category : kCategories) total += seconds.*category.share;
  for (const Category& category : kCategories) seconds.*category.share /= total > 0 ? total : 1;
  return seconds;
}

std::string percent(double share) {
  return fixed(share * 100, 1) + '%';
}

std::string table_of(const TimelineVerdict& verdict) {
  std::vector<std::vector<std::string>> rows{{"Rank", "Data", "Compute", "Communication", "Waiting", "Handlers"}};
  const auto add_row = [&](const std::string& name, const TimeShares& shares) {
    rows.push_back({name});
    for (const Category& category : kCategories) rows.back().push_back(percent(shares.*category.share));
  };
  for (int rank = 0; std::cmp_less(rank, verdict.ranks.size()); ++rank) {
    if (std::cmp_less(rank, kMostRanksShown) || rank == verdict.waited_for) add_row(concat(rank), verdict.ranks[rank]);
  }
  if (verdict.ranks.size() > 1) add_row("All", verdict.overall);
  return format_table(rows);
}

}  // namespace

/// The rank that spent least in collectives came last, and was never waiting.
void VerdictBuilder::add(std::span<const Spent> by_rank) {
  const auto last = std::ranges::min_element(by_rank, {}, &Spent::collectives);
  for (size_t rank = 0; rank < by_rank.size(); ++rank) {
    const Spent& spent = by_rank[rank];
    TimeShares& seconds = ranks_.at(rank).seconds;
    seconds.data += spent.data;
    seconds.compute += spent.compute;
    seconds.handlers += spent.handlers;
    seconds.communication += last->collectives;
    seconds.waiting += spent.collectives - last->collectives;
    ranks_.at(last - by_rank.begin()).others_waited += spent.collectives - last->collectives;
  }
}

TimelineVerdict VerdictBuilder::verdict(int64_t iterations) const {
  TimelineVerdict verdict{.iterations = iterations};
  TimeShares all;
  for (const Totals& totals : ranks_) {
    verdict.ranks.push_back(shares_of(totals.seconds));
    for (const Category& category : kCategories) all.*category.share += totals.seconds.*category.share;
  }
  verdict.overall = shares_of(all);
  const auto slowest = std::ranges::max_element(ranks_, {}, &Totals::others_waited);
  if (verdict.overall.waiting >= kLeastWaiting && slowest->others_waited >= kLeastBlame * all.waiting) {
    verdict.waited_for = static_cast<int>(slowest - ranks_.begin());
  }

  const Category* cause =
      &*std::ranges::max_element(kCategories, {}, [&](const Category& one) { return all.*one.share; });
  std::string sentences =
      concat("The largest share is ", cause->name, ", at ", percent(verdict.overall.*cause->share), '.');
  if (verdict.waited_for) {
    const Category& excess = *std::ranges::max_element(kCategories, {}, [&](const Category& one) {
      return slowest->seconds.*one.share - all.*one.share / static_cast<double>(ranks_.size());
    });
    sentences +=
        concat(" The others wait for rank ", *verdict.waited_for, ", which spends longer on ", excess.name, '.');
    if (cause->share == &TimeShares::waiting) cause = &excess;
  } else if (ranks_.size() > 1) {
    sentences += " No one rank holds the others up.";
  }
  verdict.bottleneck = cause->name;
  verdict.text = concat("Where the time of ", iterations, iterations == 1 ? " iteration" : " iterations", " went:\n",
                        table_of(verdict), sentences, *cause->advice != '\0' ? " " : "", cause->advice);
  return verdict;
}

}  // namespace lockstep::detail
