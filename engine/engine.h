#pragma once

#include <concepts>
#include <functional>
#include <string>
#include <type_traits>
#include <utility>
#include <variant>

#include <lockstep/engine/data/data_stream.h>
#include <lockstep/engine/data/pieces.h>
#include <lockstep/engine/engine_base.h>

namespace lockstep {

namespace detail {

template <class Value>
void append_values(NamedValues& values, [[maybe_unused]] const std::string& name, [[maybe_unused]] const Value& value) {
  if constexpr (requires { value.named_values(); }) {
    values = value.named_values();
  } else if constexpr (std::is_arithmetic_v<Value>) {
    values.emplace_back(name, static_cast<double>(value));
  } else if constexpr (std::same_as<Value, at::Tensor>) {
    if (value.defined() && value.numel() == 1) values.emplace_back(name, value.template item<double>());
  } else if constexpr (requires { std::string(value.begin()->first); }) {
    for (const auto& [key, entry] : value) append_values(values, key, entry);
  }
}

}  // namespace detail

/// Runs a step on each batch of some data, and fires events around it. With a World, all ranks run the same
/// iterations and stop together.
template <class Batch, class Output = void>
class Engine : public EngineBase {
 public:
  using StoredOutput = std::conditional_t<std::is_void_v<Output>, std::monostate, Output>;
  using EngineState = detail::TypedState<Batch, StoredOutput>;

  /// `step` takes the batch, or the engine and the batch, and returns the Output.
  template <class Step>
    requires std::invocable<Step&, Batch&> || std::invocable<Step&, Engine&, Batch&>
  Engine(const std::optional<World>& world, Step step)
      : Engine(world, /*takes_pieces=*/false, of_whole_share(std::move(step))) {}

  /// For supervised engines, whose step takes all the pieces of a rank's share.
  using StepOfPieces = std::function<Output(Engine&, const detail::AnyPieces&)>;
  Engine(const std::optional<World>& world, bool takes_pieces, StepOfPieces step)
      : EngineBase(world, takes_pieces, std::make_unique<EngineState>()), step_(std::move(step)) {}

  /// A local engine.
  template <class Step>
    requires(!std::derived_from<Step, EngineBase>)
  explicit Engine(Step step) : Engine(std::nullopt, std::move(step)) {}

  /// Runs over a DataLoader, a DataStream, any range, or a function that returns each batch in a `std::optional`. The
  /// data may be endless. If the last run has not met its limits, or the new ones, this one goes on from there.
  template <class Data>
    requires detail::Seekable<Data> || detail::Iterable<Data> || detail::Generator<Data> || DataStream<Data>
  EngineState& run(Data&& data, const RunOptions& options = {}) {
    const void* address = nullptr;
    if constexpr (std::is_lvalue_reference_v<Data> && std::is_object_v<std::remove_reference_t<Data>>)
      address = std::addressof(data);
    run_source(detail::make_source<EngineState>(std::forward<Data>(data)), address, options);
    return state();
  }

  /// As `EngineBase::on`, for handlers that take this typed engine.
  template <class Function>
  HandlerHandle on(const Triggers& triggers, const HandlerOptions& options, Function function,
                   std::source_location where = std::source_location::current()) {
    return add_handler(triggers, options, taking<Engine>(std::move(function)), where);
  }

  template <class Function>
  HandlerHandle on(const Triggers& triggers, Function function,
                   std::source_location where = std::source_location::current()) {
    return on(triggers, {}, std::move(function), where);
  }

  /// Takes over `handler`, calls its `attach_to(engine)`, and returns it. If it has state, checkpoints hold that too.
  /// It must be a temporary or moved from, since a variable would not be the object that runs.
  template <class Handler>
    requires(!std::is_reference_v<Handler>)
  Handler& attach(Handler&& handler) {
    Handler& kept = keep("", std::forward<Handler>(handler));
    kept.attach_to(*this);
    return kept;
  }

  /// The same for something named, such as a metric, by `attach_to(engine, name, arguments...)`.
  template <class Handler, class... Arguments>
    requires(!std::is_reference_v<Handler>)
  Handler& attach(const std::string& name, Handler&& handler, Arguments&&... arguments) {
    Handler& kept = keep(name, std::forward<Handler>(handler));
    kept.attach_to(*this, name, std::forward<Arguments>(arguments)...);
    return kept;
  }

  EngineState& state() { return static_cast<EngineState&>(EngineBase::state()); }
  [[nodiscard]] const EngineState& state() const { return static_cast<const EngineState&>(EngineBase::state()); }

  /// The state's batch and output. They throw at events that have none.
  Batch& batch() {
    if (!state().detail_pieces.detail_rounds.empty()) {
      detail::fail(
          "in exact mode, and with a DataLoader's micro_batch_size or tokens, a rank's batch is in pieces, which only "
          "the step function sees. Read the output");
    }
    return present(state().batch, "batch", "GetBatchCompleted");
  }
  StoredOutput& output() { return present(state().output, "output", "IterationCompleted"); }

  [[nodiscard]] NamedValues output_values() const override {
    NamedValues values;
    if (const auto& latest = state().output) detail::append_values(values, "output", *latest);
    return values;
  }

 private:
  template <class Step>
  static StepOfPieces of_whole_share(Step step) {
    return [held = std::make_shared<Step>(std::move(step))]([[maybe_unused]] Engine& engine,
                                                            const detail::AnyPieces& pieces) -> Output {
      auto& batch = pieces.detail_batch<Batch>(0);
      if constexpr (std::invocable<Step&, Batch&>) {
        return static_cast<Output>((*held)(batch));
      } else {
        return static_cast<Output>((*held)(engine, batch));
      }
    };
  }

  template <class Value>
  static Value& present(std::optional<Value>& value, const char* what, const char* since) {
    if (!value) detail::fail("the engine has no ", what, " now. It has one from ", since, " until the next iteration");
    return *value;
  }

  void clear_batch() override { state().batch.reset(); }
  void clear_output() override { state().output.reset(); }

  int64_t step() override {
    detail::AnyPieces& pieces = state().detail_pieces;
    // Data that gives a whole share leaves it in the state, where handlers could change it until now.
    if (pieces.detail_batches.empty())
      pieces.detail_batches.emplace_back(std::shared_ptr<void>(), std::addressof(batch()));
    const int64_t samples = detail::samples_in<Batch>(pieces);
    if constexpr (std::is_void_v<Output>) {
      step_(*this, pieces);
      state().output.emplace();
    } else {
      state().output.emplace(step_(*this, pieces));
    }
    return samples;
  }

  StepOfPieces step_;
};

}  // namespace lockstep
