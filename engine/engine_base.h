#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <source_location>
#include <string>
#include <typeinfo>
#include <vector>

#include <lockstep/core/identity.h>
#include <lockstep/core/timer.h>
#include <lockstep/distributed/optim/optimizer.h>
#include <lockstep/distributed/world.h>
#include <lockstep/engine/data/feed.h>
#include <lockstep/engine/handler_table.h>
#include <lockstep/engine/hooks.h>
#include <lockstep/engine/state.h>
#include <lockstep/engine/tracking.h>
#include <lockstep/formats/state_dict.h>

namespace lockstep {
namespace detail {

/// What any rank can ask of all of them. They are exchanged after IterationCompleted and each epoch-level event.
enum Request : uint8_t {
  kTerminate = 1,
  kTerminateEpoch = 2,
  kInterrupt = 4,
  kSave = 8,
  kSaveAndExit = 16,
  kReserve = 32
};

}  // namespace detail

/// A run ends at whichever limit it meets first. With neither, it is one epoch, unless it goes on from an earlier call,
/// whose limits it keeps.
struct RunOptions {
  std::optional<int64_t> max_epochs;
  std::optional<int64_t> max_iterations;

  /// By default one pass over the data. With another length, the position in the data carries across epochs.
  std::optional<int64_t> epoch_length;
};

/// The part of Engine that does not depend on its batch and output types. An engine is used from one thread.
class EngineBase {
 public:
  EngineBase(EngineBase&&) noexcept;
  EngineBase& operator=(EngineBase&&) noexcept;
  virtual ~EngineBase();

  /// Adds a handler, which takes the engine or nothing. An event's handlers run in the order in which they were added.
  template <class Function>
  HandlerHandle on(const Triggers& triggers, const HandlerOptions& options, Function function,
                   std::source_location where = std::source_location::current()) {
    return add_handler(triggers, options, taking<EngineBase>(std::move(function)), where);
  }

  template <class Function>
  HandlerHandle on(const Triggers& triggers, Function function,
                   std::source_location where = std::source_location::current()) {
    return on(triggers, {}, std::move(function), where);
  }

  /// Runs the handlers of one of the user's own events.
  void fire(const Event& event) { handlers_.fire(event, *this, *state_); }

  // Any rank may ask for a stop. All stop together: after the present iteration's IterationCompleted, or, if asked
  // from an epoch-level event, before the next fetch.

  /// Ends the run with Terminate and Completed.
  void terminate() { requests_ |= detail::kTerminate; }

  /// Ends the epoch with TerminateSingleEpoch and EpochCompleted. The next one starts the data again.
  void terminate_epoch() { requests_ |= detail::kTerminateEpoch; }

  /// Fires Interrupt and returns from `run`. The next `run` goes on in place; keep the data alive until then.
  void interrupt() { requests_ |= detail::kInterrupt; }

  // Any rank may ask these of the Checkpointer, or of whatever else saves the run at a boundary.

  void request_save() { requests_ |= detail::kSave; }
  void request_save_and_exit() { requests_ |= detail::kSaveAndExit; }
  void detail_request_reserve() { requests_ |= detail::kReserve; }

  /// The handlers of that type that `attach` has taken over, in that order.
  template <class Handler>
  [[nodiscard]] std::vector<Handler*> attached_handlers() const {
    std::vector<Handler*> found;
    for (const auto& [type, object] : attachments_) {
      if (*type == typeid(Handler)) found.push_back(static_cast<Handler*>(object.get()));
    }
    return found;
  }

  State& state() { return *state_; }
  [[nodiscard]] const State& state() const { return *state_; }

  /// Empty for a local engine, whose handlers all run and which calls no collective.
  [[nodiscard]] const std::optional<World>& world() const { return world_; }

  /// The numbers in the latest output: a number or one-element tensor as "output", a map's entries, or what the
  /// output's own `named_values()` returns.
  [[nodiscard]] virtual NamedValues output_values() const = 0;

  /// The optimizer whose learning rate handlers show. Null unless set.
  [[nodiscard]] Optimizer* optimizer() const { return optimizer_; }
  void set_optimizer(Optimizer& optimizer) { optimizer_ = &optimizer; }

  void set_uneven_data(UnevenData policy) { feed_.policy = policy; }

  /// Makes every run start afresh on the data's first pass, as an evaluation should. Otherwise a run goes on from the
  /// last one if the limits leave room, and a new one sees the next shuffle.
  void repeat_runs() { repeats_runs_ = true; }

  /// Makes the engine keep the totals in `Times`, for six readings of the clock in each iteration.
  void time_iterations() { times_iterations_ = true; }

  /// Replaces the steady clock, and a GPU's events, for the engine and its handlers, as a test of time needs.
  void set_clock(HostClock clock) { clock_ = std::move(clock); }
  [[nodiscard]] Seconds now() const;

  /// Makes `object` part of this engine's checkpoints, under a name of letters, digits, `_`, `-` and `.`. The object
  /// must outlive the engine's runs. With `per_rank`, each rank's own object is kept, such as its replay buffer.
  template <Stateful Object>
  void track(const std::string& name, Object& object, Tracking tracking = Tracking::Shared) {
    add_tracked(name, std::addressof(object),
                {[&object] { return StateDict(object.state_dict()); },
                 [&object](const StateDict& saved) { object.load_state_dict(saved); }},
                detail::TrackingDetails::of(object, tracking));
  }

  struct TrackedState {
    std::function<StateDict()> save;
    std::function<void(const StateDict&)> load;
  };

  /// All that `track` and `attach` have made part of this engine's checkpoints, by name.
  [[nodiscard]] const std::map<std::string, TrackedState>& tracked_states() const { return tracked_; }

  /// The engine's own counters, position in the data and metrics. The next `run` after loading goes on from there, or
  /// returns at once if its limits lie before that. Over a DataStream, saving is a collective.
  [[nodiscard]] StateDict state_dict() const;
  void load_state_dict(const StateDict& saved);

  /// The parts of the job's identity that this engine adds, such as a trainer's options. Set your own before `run`.
  Identity& identity() { return identity_; }

  EngineHooks& hooks() { return hooks_; }

  /// The parts of the latest run's data. They are known only from the first function's call on, which is during a run.
  void detail_keep_data_identity() { feed_.keep_parts(); }
  [[nodiscard]] const Identity& detail_data_identity() const { return feed_.parts(); }

  /// Whether the state lies beyond this run's limits, as a checkpoint's does in the earlier stages of its program.
  [[nodiscard]] bool detail_is_past_limits() const;

  [[nodiscard]] const auto& detail_tracking() const { return tracking_details_; }
  detail::HandlerTable& detail_handlers() { return handlers_; }

  /// During a run, each number of rows that some rank's share of some batch has, as far as the data knows.
  [[nodiscard]] std::vector<int64_t> detail_share_sizes() const { return feed_.share_sizes(); }

  /// That of the present or the latest run, since its data may ask for one.
  [[nodiscard]] const std::shared_ptr<const detail::Division>& detail_division() const { return division_; }

  /// The clock of this engine's work: its world's device's, unless `set_clock` has replaced it.
  [[nodiscard]] detail::Timepiece detail_timepiece() const;

 protected:
  /// A step that `takes_pieces` needs a world. Any other gets whole shares.
  EngineBase(const std::optional<World>& world, bool takes_pieces, std::unique_ptr<State> state);

  template <class Self, class Function>
  static std::function<void(EngineBase&)> taking(Function function) {
    // The shared pointer lets a handler that cannot be copied be kept in a std::function.
    return [held = std::make_shared<Function>(std::move(function))]([[maybe_unused]] EngineBase& engine) {
      if constexpr (std::invocable<Function&>) {
        static_cast<void>((*held)());
      } else {
        static_cast<void>((*held)(static_cast<Self&>(engine)));
      }
    };
  }

  HandlerHandle add_handler(const Triggers& triggers, const HandlerOptions& options,
                            std::function<void(EngineBase&)> function, std::source_location where);

  /// Keeps `object` for as long as the engine lives, and tracks it if it has state.
  template <class Object>
  Object& keep(const std::string& name, Object&& object);

  /// `data` identifies the caller's data, or is null for a temporary.
  void run_source(std::unique_ptr<detail::Source> source, const void* data, const RunOptions& options);

  virtual void clear_batch() = 0;
  virtual void clear_output() = 0;

  /// Runs the step, and returns the number of this rank's samples.
  virtual int64_t step() = 0;

 private:
  /// What the loop does next. With the state, it is all that is needed to go on after an interrupt or a restart.
  enum class Phase : uint8_t { BetweenEpochs, InEpoch, EpochCutShort };
  enum class Outcome : uint8_t { Going, Terminated, Interrupted };
  enum class History : uint8_t { None, Ended, Interrupted, Loaded };

  void add_tracked(const std::string& name, const void* object, TrackedState tracked, detail::TrackingDetails details);
  [[nodiscard]] std::string unused_name(const std::string& wanted, const std::type_info& type) const;

  void prepare_run(std::unique_ptr<detail::Source> source, const void* data, const RunOptions& options);
  void check_ranks_agree(const RunOptions& options) const;
  void set_limits(const RunOptions& options);
  void agree_on_epoch_length(const RunOptions& options);
  [[nodiscard]] bool has_met_limits() const;
  [[nodiscard]] bool has_room_to_go_on(const RunOptions& options) const;
  void run_loop(bool fire_started);
  Outcome run_epoch();
  Outcome run_iterations();
  bool run_iteration(bool timed);
  void add_times(bool wait);
  bool fetch();
  unsigned agree();
  unsigned agree_within_epoch();
  void pass_boundary(EngineHooks::Boundary::After after, unsigned requests);
  static Outcome outcome_of(unsigned requests);
  void report_exception();

  std::optional<World> world_;
  std::optional<World> peers_;  ///< The same, if it has other ranks to agree with.
  bool takes_pieces_;
  std::shared_ptr<const detail::Division> division_;
  std::unique_ptr<State> state_;
  std::vector<std::pair<const std::type_info*, std::shared_ptr<void>>> attachments_;
  detail::HandlerTable handlers_;
  EngineHooks hooks_;
  Identity identity_;
  std::map<std::string, TrackedState> tracked_;
  std::map<std::string, detail::TrackingDetails> tracking_details_;
  std::set<const void*> tracked_objects_;
  unsigned requests_ = 0;
  detail::Feed feed_;
  HostClock clock_;
  DeferredTimer fetch_timer_{at::kCPU};
  DeferredTimer step_timer_{at::kCPU};
  Optimizer* optimizer_ = nullptr;
  bool times_iterations_ = false;
  bool repeats_runs_ = false;

  Phase phase_ = Phase::BetweenEpochs;
  History history_ = History::None;
  bool running_ = false;
  bool relearn_epoch_length_ = false;
  const void* last_data_ = nullptr;
  int64_t unreported_samples_ = 0;
};

// Not inline, so that handlers/prebuilt.h can spare programs its instantiation.
template <class Object>
Object& EngineBase::keep(const std::string& name, Object&& object) {
  const auto kept = std::make_shared<Object>(std::forward<Object>(object));
  attachments_.emplace_back(&typeid(Object), kept);
  if constexpr (Stateful<Object>) track(unused_name(name, typeid(Object)), *kept);
  return *kept;
}

}  // namespace lockstep
