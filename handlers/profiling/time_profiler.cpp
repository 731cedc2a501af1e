#include <lockstep/handlers/profiling/time_profiler.h>

#include <lockstep/core/log.h>
#include <lockstep/core/table.h>
#include <lockstep/handlers/profiling/interval_log.h>
#include <lockstep/handlers/profiling/iteration_csv.h>

namespace lockstep::detail {
namespace {

constexpr size_t kProcessing = 0;
constexpr size_t kDataflow = 1;
constexpr size_t kFirstHandlers = 2;
constexpr const char* kTotal = "Total";

/// Whether `State::iteration` has yet to move on to the iteration that this part belongs to.
bool leads_into_iteration(const Part& part) {
  if (part.kind != Part::Kind::Handler) return part.kind == Part::Kind::Fetch;
  return part.event->detail_id() <= Event::GetBatchCompleted.detail_id() || *part.event == Event::DataExhausted;
}

std::vector<std::string> cells_of(const ProfileRow& row) {
  const TimeStatistics& times = row.times;
  if (times.count() == 0) return {row.name, row.event, "not triggered"};
  if (row.name == kTotal && row.event.empty()) return {row.name, "", fixed(times.total().count(), 5)};
  const auto milliseconds = [](Seconds duration) { return fixed(duration.count() * 1000, 3); };
  return {row.name,
          row.event,
          fixed(times.total().count(), 5),
          concat(times.count()),
          concat(milliseconds(times.min()), " / ", times.min_index()),
          concat(milliseconds(times.max()), " / ", times.max_index()),
          milliseconds(times.mean()),
          milliseconds(times.deviation())};
}

}  // namespace

class TimeProfiler::Recorder final : public Observer {
 public:
  Recorder(Rows kind, ProfilerOptions options) : by_handler_(kind == Rows::ByHandler), options_(std::move(options)) {}

  void attach_to(EngineBase& engine) {
    state_ = &engine.state();
    engine.detail_handlers().observers.push_back(this);
    EngineHooks& hooks = engine.hooks();
    hooks.before_run.emplace_back([this](EngineBase& running) { start(running); });
    hooks.at_boundary.emplace_back([this](EngineBase& running, const EngineHooks::Boundary& boundary) {
      if (boundary.after == EngineHooks::Boundary::After::Start) open_csv(running);
      boundary.after == EngineHooks::Boundary::After::Run ? finish() : harvest(/*wait=*/false);
    });
    hooks.on_stop.emplace_back([this] { finish(); });
    hooks.after_run.emplace_back([this] {
      if (csv_) csv_->finish();
    });
  }

  void begin(const Part& part) override {
    if (rows_.empty()) return open_.push_back(0);  // It was attached in the middle of a run.
    const int64_t iteration = state_->iteration + (leads_into_iteration(part) ? 1 : 0);
    const size_t row = part.kind == Part::Kind::Handler ? row_of(*part.event, *part.handler)
                       : part.kind == Part::Kind::Step  ? kProcessing
                                                        : kDataflow;
    open_.push_back(log_.begin({row, part.count, state_->epoch, iteration}));
  }

  void end(const Part& /*part*/) override {
    log_.end(open_.back());
    open_.pop_back();
  }

  std::vector<ProfileRow> results() {
    harvest(/*wait=*/true);
    std::vector<ProfileRow> results;
    Seconds total{0};
    for (const Row& row : rows_) {
      results.push_back(row.shown);
      if (row.firing) results.back().times.detail_add(row.firing->second);
      if (results.size() > kFirstHandlers) total += results.back().times.total();
    }
    if (!by_handler_ || results.empty()) return results;
    results.emplace_back(ProfileRow{kTotal}).times.detail_add(total);
    std::ranges::rotate(results, results.begin() + kFirstHandlers);
    return results;
  }

  std::string table() {
    std::vector<std::vector<std::string>> cells{{by_handler_ ? "Handler" : "Part", by_handler_ ? "Event" : "",
                                                 "Total (s)", "Count", "Min (ms) / at", "Max (ms) / at", "Mean (ms)",
                                                 "Std (ms)"}};
    for (const ProfileRow& row : results()) cells.push_back(cells_of(row));
    const std::string text = format_table(cells, 2);
    return text.substr(0, text.size() - 1);
  }

 private:
  struct Label {
    size_t row;
    int64_t count;
    int64_t epoch;
    int64_t iteration;
  };

  struct Row {
    ProfileRow shown;

    /// By event: the counter of the latest firing, and the time of its handlers so far.
    std::optional<std::pair<int64_t, Seconds>> firing;
  };

  void start(EngineBase& engine) {
    log_ = IntervalLog<Label>(engine.detail_timepiece());
    open_.clear();
    csv_.reset();
    has_printed_ = false;
    rows_ = {{{"Processing"}}, {{"Dataflow"}}};
    by_name_.clear();
    known_.clear();
    for (const Event& event :
         {Event::Started, Event::EpochStarted, Event::GetBatchStarted, Event::GetBatchCompleted,
          Event::IterationStarted, Event::IterationCompleted, Event::EpochCompleted, Event::Completed}) {
      if (!by_handler_) row_named(std::string(event.name()), "");
    }
    for (const auto& [event, handler] : engine.detail_handlers().list()) {
      if (known_.contains({handler.get(), event.detail_id()})) continue;
      if (by_handler_) rows_.push_back({{handler->name, std::string(event.name())}});
      known_[{handler.get(), event.detail_id()}] = {by_handler_ ? rows_.size() - 1 : row_of(event, *handler), handler};
    }
  }

  /// Handlers that are added during a run share a row for each name, so that the rows stay few.
  size_t row_of(const Event& event, const Handler& handler) {
    if (const auto found = known_.find({&handler, event.detail_id()}); found != known_.end())
      return found->second.first;
    return by_handler_ ? row_named(handler.name, std::string(event.name())) : row_named(std::string(event.name()), "");
  }

  size_t row_named(const std::string& name, const std::string& event) {
    const auto [entry, is_new] = by_name_.try_emplace({name, event}, rows_.size());
    if (is_new) rows_.push_back({{name, event}});
    return entry->second;
  }

  void finish() {
    harvest(/*wait=*/true);
    // A signal after the last iteration stops a run that has already finished.
    if (options_.print && !std::exchange(has_printed_, true)) log::info(table());
  }

  void open_csv(const EngineBase& engine) {
    if (options_.csv.empty() || (engine.world() && engine.world()->rank() != 0)) return;
    std::vector<std::string> columns;
    columns.reserve(rows_.size() + 1);
    for (const Row& row : rows_) {
      columns.push_back(row.shown.event.empty() ? row.shown.name : concat(row.shown.name, " (", row.shown.event, ')'));
    }
    last_column_ = columns.size();
    columns.emplace_back("Added later");
    csv_.emplace(options_.csv, columns, engine.state().resumed);
  }

  void harvest(bool wait) {
    log_.harvest(wait, [&](const auto& interval) {
      const Label& label = interval.label;
      add(rows_[label.row], label, interval.own);
      if (!csv_) return;
      csv_->add(label.iteration, std::min(label.row, last_column_), interval.own);
      if (label.row == kProcessing) csv_->note_step(label.epoch, label.iteration);
    });
  }

  void add(Row& row, const Label& label, Seconds duration) const {
    if (by_handler_ || label.row < kFirstHandlers) return row.shown.times.detail_add(duration);
    if (row.firing && row.firing->first == label.count) {
      row.firing->second += duration;
      return;
    }
    if (row.firing) row.shown.times.detail_add(row.firing->second);
    row.firing = {label.count, duration};
  }

  bool by_handler_;
  ProfilerOptions options_;
  bool has_printed_ = false;
  const State* state_ = nullptr;
  IntervalLog<Label> log_;
  std::vector<uint64_t> open_;
  std::vector<Row> rows_;
  std::map<std::pair<std::string, std::string>, size_t> by_name_;

  /// The row of each handler that the run began with. It is held, so that no other can take its address.
  std::map<std::pair<const Handler*, size_t>, std::pair<size_t, std::shared_ptr<const Handler>>> known_;

  std::optional<IterationCsv> csv_;
  size_t last_column_ = 0;
};

TimeProfiler::TimeProfiler(Rows rows, ProfilerOptions options)
    : recorder_(std::make_shared<Recorder>(rows, std::move(options))) {}

void TimeProfiler::attach_to(EngineBase& engine) & {
  recorder_->attach_to(engine);
}

std::vector<ProfileRow> TimeProfiler::results() const {
  return recorder_->results();
}

std::string TimeProfiler::table() const {
  return recorder_->table();
}

}  // namespace lockstep::detail
