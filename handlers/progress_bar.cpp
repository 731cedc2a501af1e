#include <lockstep/handlers/progress_bar.h>

#include <algorithm>
#include <cmath>
#include <iomanip>

#include <lockstep/core/console.h>
#include <lockstep/core/table.h>

namespace lockstep {

using detail::concat;

namespace {

constexpr Seconds kRedrawPeriod{0.1};
constexpr Seconds kShortestLinePeriod{10};
constexpr Seconds kLongestLinePeriod{600};
constexpr int kLongestBar = 24;
constexpr int kShortestBar = 5;

std::string clock_text(Seconds duration) {
  const auto seconds = static_cast<int64_t>(std::min(duration.count(), 1e12));
  const auto two_digits = [](int64_t value) { return concat(value < 10 ? "0" : "", value); };
  const std::string minutes =
      seconds < 3600 ? concat(seconds / 60) : concat(seconds / 3600, ':', two_digits(seconds / 60 % 60));
  return concat(minutes, ':', two_digits(seconds % 60));
}

std::string short_time(Seconds duration) {
  const double milliseconds = duration.count() * 1000;
  if (milliseconds >= 1000) return detail::fixed(duration.count(), 1) + 's';
  return detail::fixed(milliseconds, milliseconds < 10 ? 2 : 0) + "ms";
}

/// Cuts `line` to `width` bytes, between UTF-8 characters.
std::string cut(const std::string& line, size_t width) {
  while (width > 0 && width < line.size() && (static_cast<unsigned char>(line[width]) & 0xC0U) == 0x80U) --width;
  return line.substr(0, width);
}

}  // namespace

ProgressBar::ProgressBar(ProgressBarOptions options)
    : options_(std::move(options)),
      display_(options_.detail_display.value_or(detail::ProgressDisplay{
          detail::console::terminal_columns, detail::console::write_line, detail::console::set_status})),
      follows_epochs_(options_.update.event().counter() == Event::Counter::Epoch),
      spans_run_(follows_epochs_ || options_.close.event() == Event::Completed) {}

void ProgressBar::attach_to(EngineBase& engine) & {
  const Event& moves = options_.update.event();
  const Event& closes = options_.close.event();
  if (options_.close.detail_is_filtered()) detail::fail("a progress bar's closing event must not be filtered");
  const size_t moves_at =
      moves.detail_id() > Event::Completed.detail_id() ? Event::IterationStarted.detail_id() : moves.detail_id();
  if (closes.detail_id() > Event::Completed.detail_id() || closes.detail_id() <= moves_at) {
    detail::fail("a progress bar's closing event must come later than its update event, but ", closes.name(),
                 " does not follow ", moves.name());
  }

  if (engine.world() && engine.world()->rank() != 0) return;
  engine.time_iterations();
  const HandlerOptions handler(on_rank_zero, "ProgressBar");
  engine.on(Event::Started, handler, [this](const EngineBase& running) { run_start_ = last_shown_ = running.now(); });
  // A run that goes on within an epoch has no EpochStarted.
  engine.on(Event::EpochStarted | Event::GetBatchStarted, handler,
            [this](const EngineBase& running) { open(running); });
  engine.on(options_.update, handler, [this](const EngineBase& running) { update(running); });
  engine.on(options_.close | Event::Completed | Event::Interrupt, handler,
            [this](const EngineBase& running) { close(running, false); });
  engine.on(Event::ExceptionRaised, handler, [this](const EngineBase& running) { close(running, true); });
}

int64_t ProgressBar::position(const State& state) const {
  if (follows_epochs_) return state.epoch;
  return spans_run_ ? state.iteration : state.iteration_in_epoch;
}

std::optional<int64_t> ProgressBar::total(const State& state) const {
  if (follows_epochs_) return state.max_epochs;
  int64_t most = INT64_MAX;
  if (state.epoch_length && !spans_run_) most = *state.epoch_length;
  if (state.epoch_length && spans_run_ && state.max_epochs && *state.max_epochs < INT64_MAX / *state.epoch_length) {
    most = *state.epoch_length * *state.max_epochs;
  }
  if (state.max_iterations) most = std::min(most, *state.max_iterations - (state.iteration - position(state)));
  return most < INT64_MAX ? std::optional(most) : std::nullopt;
}

void ProgressBar::open(const EngineBase& engine) {
  if (start_) return;
  const State& state = engine.state();
  shown_position_ = position(state) - (follows_epochs_ ? 1 : 0);
  start_ = Start{engine.now(), shown_position_, state.samples, state.times};
  is_live_ = display_.columns().has_value();
}

void ProgressBar::update(const EngineBase& engine) {
  if (!start_) return;
  const bool is_first = shown_position_ == start_->position;
  shown_position_ = position(engine.state());
  const Seconds now = engine.now();
  const Seconds period =
      is_live_ ? kRedrawPeriod : std::clamp((now - run_start_) / 4, kShortestLinePeriod, kLongestLinePeriod);
  if (now - last_shown_ < period && !(is_live_ && is_first)) return;
  last_shown_ = now;
  if (is_live_) {
    display_.set_status(render(engine, *start_, display_.columns()));
  } else if (shown_position_ != total(engine.state())) {  // Closing writes that line.
    display_.write_line(render(engine, *start_, std::nullopt));
  }
}

void ProgressBar::close(const EngineBase& engine, bool failed) {
  const std::optional<Start> start = std::exchange(start_, std::nullopt);
  if (!start) return;
  if (is_live_) display_.set_status("");
  if (failed || (is_live_ && !options_.persist)) return;
  shown_position_ = position(engine.state());
  last_shown_ = engine.now();
  display_.write_line(render(engine, *start, std::nullopt));
}

std::string ProgressBar::render_values(const EngineBase& engine) const {
  NamedValues values = engine.output_values();
  for (const auto& [name, value] : engine.state().metrics) {
    // A metric is steadier than an output of the same name.
    std::erase_if(values, [&](const auto& entry) { return entry.first == name; });
    if (value.is_number()) values.emplace_back(name, value);
  }
  std::string text;
  for (const auto& [name, value] : values) {
    if (options_.values && std::ranges::count(*options_.values, name) == 0) continue;
    text += concat("  ", printable(name), ' ', std::setprecision(4), value);
  }
  if (const Optimizer* optimizer = engine.optimizer(); optimizer != nullptr && optimizer->group_count() > 0) {
    text += concat("  lr ", std::setprecision(3), optimizer->learning_rate(0));
  }
  return text;
}

std::string ProgressBar::render(const EngineBase& engine, const Start& start, std::optional<int> columns) const {
  const State& state = engine.state();
  const std::string title = !options_.description.empty()
                                ? printable(options_.description)
                                : concat("Epoch ", state.epoch, state.max_epochs ? concat('/', *state.max_epochs) : "");
  const std::optional<int64_t> end = total(state);
  const double fraction =
      end && *end > 0 ? std::min(1.0, static_cast<double>(shown_position_) / static_cast<double>(*end)) : 0;
  const Seconds elapsed = engine.now() - start.time;

  std::string text = concat("  ", shown_position_,
                            end ? concat('/', *end, ' ', shown_position_ * 100 / std::max<int64_t>(*end, 1), '%') : "",
                            "  ", clock_text(elapsed));
  if (end && shown_position_ > start.position && shown_position_ < *end) {
    text += '<' + clock_text(elapsed * static_cast<double>(*end - shown_position_) /
                             static_cast<double>(shown_position_ - start.position));
  }
  text += render_values(engine);
  if (const Seconds busy = state.times.iterations - start.times.iterations;
      state.samples > start.samples && busy > Seconds(0)) {
    text += concat("  ", std::llround(static_cast<double>(state.samples - start.samples) / busy.count()), " samples/s");
  }
  if (const auto iterations = static_cast<double>(state.times.steps - start.times.steps); iterations > 0) {
    text += concat("  step ", short_time((state.times.step - start.times.step) / iterations), "  fetch ",
                   short_time((state.times.fetch - start.times.fetch) / iterations));
  }
  if (!columns) return title + text;

  // The last column stays free, since writing there makes some terminals wrap.
  const int width = std::clamp(*columns - 4 - static_cast<int>(title.size() + text.size()), kShortestBar, kLongestBar);
  const auto filled = static_cast<int>(fraction * width);
  const std::string bar = end ? concat(" [", std::string(filled, '#'), std::string(width - filled, '-'), ']') : "";
  return cut(title + bar + text, std::max(*columns - 1, 1));
}

}  // namespace lockstep
