#include <lockstep/handlers/profiling/timeline.h>

#include <cstring>
#include <mutex>

#include <lockstep/core/file.h>
#include <lockstep/core/log.h>
#include <lockstep/handlers/profiling/interval_log.h>
#include <lockstep/handlers/profiling/trace_file.h>

namespace lockstep {

using After = EngineHooks::Boundary::After;
using detail::SpanKind;
using detail::Spent;
using detail::Tracer;

namespace {

/// The ranks compare their times after so many iterations, which bounds the memory that those take.
constexpr int64_t kIterationsPerExchange = 256;

}  // namespace

class Timeline::Recorder final : public Tracer, public std::enable_shared_from_this<Recorder> {
 public:
  explicit Recorder(TimelineOptions options) : options_(std::move(options)) {
    if (options_.trace_iterations < 1)
      detail::fail("Timeline's trace_iterations must be 1 or more, not ", options_.trace_iterations);
  }

  void attach_to(EngineBase& engine) {
    EngineHooks& hooks = engine.hooks();
    // A span can keep this alive on the communication thread, where a World must not die, so the hooks hold that.
    const World world = engine.world() ? *engine.world() : World::alone();
    hooks.at_boundary.emplace_back([this, world](EngineBase& running, const EngineHooks::Boundary& boundary) {
      if (boundary.after == After::Start) start(running, world);
      if (boundary.after == After::Iteration && is_started_) close_iteration(world);
      if (boundary.after == After::Run && is_started_) finish(world);
    });
    hooks.on_continue.emplace_back([this] {
      if (is_started_) Tracer::install(shared_from_this());
    });
    hooks.on_stop.emplace_back([this, world, &state = engine.state()] {
      if (is_started_ && state.iteration >= first_iteration_ + iterations_) close_iteration(world);
      if (is_started_) finish(world);
    });
    hooks.after_run.emplace_back([this] { pause(); });
  }

  uint64_t begin(SpanKind kind, std::string name) override {
    const std::scoped_lock lock(mutex_);
    if (kind == SpanKind::Background) detail::use_device(log_.timepiece().device);
    return log_.begin({kind, std::move(name), iterations_}, /*is_apart=*/kind == SpanKind::Background);
  }

  void end(uint64_t span) noexcept override {
    try {
      const std::scoped_lock lock(mutex_);
      log_.end(span);
    } catch (...) {
      log::debug(detail::message_of());  // Only a device that has faulted fails here, and its next call says so too.
    }
  }

  [[nodiscard]] const TimelineVerdict& verdict() const { return verdict_; }

 private:
  struct Label {
    SpanKind kind;
    std::string name;
    int64_t iteration;  ///< Of this run, from 0.
  };

  void start(const EngineBase& engine, const World& world) {
    if (Tracer::installed())
      detail::fail("a Timeline is already recording, and includes the engines that its handlers run");
    if (!options_.trace.empty() && world.rank() == 0) {
      if (is_directory(options_.trace))
        detail::fail("the trace's path ", quote(options_.trace.string()), " is a folder");
      prepare_folder(absolute(options_.trace).parent_path());
    }
    trace_.reset();
    if (!options_.trace.empty()) trace_.emplace(world.rank());
    builder_ = detail::VerdictBuilder(world.size());
    spent_.clear();
    first_iteration_ = engine.state().iteration + 1;
    exchanged_ = 0;

    // The ranks leave the barrier together, with idle devices, so this is the same moment on all their clocks.
    const detail::Timepiece timepiece = engine.detail_timepiece();
    detail::StreamEvent(timepiece.device).wait();
    world.labelled("the start of the timeline").barrier();
    origin_ = timepiece.now();
    {
      const std::scoped_lock lock(mutex_);
      log_ = detail::IntervalLog<Label>(timepiece);
      iterations_ = 0;
    }
    is_started_ = true;
    Tracer::install(shared_from_this());
  }

  void pause() const {
    if (Tracer::installed().get() == this) Tracer::install(nullptr);
  }

  void close_iteration(const World& world) {
    pause();
    {
      const std::scoped_lock lock(mutex_);
      ++iterations_;
    }
    const bool ends_trace = trace_ && iterations_ == options_.trace_iterations;
    const bool exchanges = iterations_ - exchanged_ == kIterationsPerExchange;
    harvest(/*wait=*/ends_trace || exchanges);
    if (ends_trace) write_trace(world);
    if (exchanges) exchange(world, iterations_);
    Tracer::install(shared_from_this());
  }

  void finish(const World& world) {
    pause();
    is_started_ = false;
    harvest(/*wait=*/true);
    if (trace_) write_trace(world);
    exchange(world, iterations_ + 1);  // With what followed the last iteration.
    verdict_ = builder_.verdict(iterations_);
    if (options_.print) log::info(verdict_.text);
  }

  void harvest(bool wait) {
    const std::scoped_lock lock(mutex_);
    log_.harvest(wait, [&](const auto& interval) {
      const auto& [kind, name, iteration] = interval.label;
      if (trace_) trace_->add(kind, name, first_iteration_ + iteration, interval.start.since(origin_), interval.length);
      if (kind == SpanKind::Background) return;
      const auto index = static_cast<size_t>(std::max<int64_t>(iteration - exchanged_, 0));
      spent_.resize(std::max(spent_.size(), index + 1));
      Spent& spent = spent_[index];
      double& seconds = kind == SpanKind::Data      ? spent.data
                        : kind == SpanKind::Compute ? spent.compute
                        : kind == SpanKind::Handler ? spent.handlers
                                                    : spent.collectives;
      seconds += interval.own.count();
    });
  }

  void write_trace(const World& world) { std::exchange(trace_, std::nullopt)->write(world, options_.trace); }

  /// Compares the ranks' iterations before `end`.
  void exchange(const World& world, int64_t end) {
    spent_.resize(end - exchanged_);
    exchanged_ = end;
    const std::string_view own(reinterpret_cast<const char*>(spent_.data()), spent_.size() * sizeof(Spent));
    const std::vector<std::string> all = world.labelled("the timeline's times").all_gather(own);
    std::vector<Spent> by_rank(all.size());
    for (size_t offset = 0; offset < own.size(); offset += sizeof(Spent)) {
      for (size_t rank = 0; rank < all.size(); ++rank)
        std::memcpy(&by_rank[rank], &all[rank].at(offset), sizeof(Spent));
      builder_.add(by_rank);
    }
    spent_.clear();
  }

  TimelineOptions options_;
  bool is_started_ = false;
  detail::Moment origin_;
  int64_t first_iteration_ = 1;
  int64_t exchanged_ = 0;
  std::vector<Spent> spent_;  ///< For the iterations from `exchanged_` on.
  std::optional<detail::TraceFile> trace_;
  detail::VerdictBuilder builder_;
  TimelineVerdict verdict_;

  // Other threads use these, and only the engine's changes the count.
  std::mutex mutex_;
  detail::IntervalLog<Label> log_;
  int64_t iterations_ = 0;
};

Timeline::Timeline(TimelineOptions options) : recorder_(std::make_shared<Recorder>(std::move(options))) {}

void Timeline::attach_to(EngineBase& engine) & {
  recorder_->attach_to(engine);
}

const TimelineVerdict& Timeline::verdict() const {
  return recorder_->verdict();
}

}  // namespace lockstep
