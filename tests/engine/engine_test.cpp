#include <lockstep/engine/engine.h>

#include <forward_list>
#include <ranges>

#include "support/testing.h"

namespace lockstep::testing {
namespace {

using Counts = std::vector<int64_t>;
using detail::concat;
using std::views::iota;

/// An engine whose step notes each batch, and which notes chosen events as "Name@iteration".
struct Recorder {
  explicit Recorder(const std::optional<World>& ranks = {})
      : engine(ranks, [this](int batch) {
          batches.push_back(batch);
          return batch * 10;
        }) {}

  void note(std::initializer_list<Event> events) {
    for (const Event& event : events) {
      engine.on(event, [this, event] {
        trace += concat(trace.empty() ? "" : " ", event.name(), '@', engine.state().iteration);
      });
    }
  }

  void note_outline() {
    note({Event::Started, Event::EpochStarted, Event::EpochCompleted, Event::Completed, Event::DataExhausted,
          Event::Terminate, Event::TerminateSingleEpoch, Event::Interrupt, Event::ExceptionRaised});
  }

  Counts batches;
  std::string trace;
  Engine<int, int> engine;
};

/// The iterations, out of `iterations`, at which a handler on `triggers` runs.
Counts firings(const Triggers& triggers, int iterations) {
  Recorder run;
  Counts seen;
  run.engine.on(triggers, [&](auto& engine) { seen.push_back(engine.state().iteration); });
  run.engine.run(iota(0, iterations));
  return seen;
}

auto counting_to(int end) {
  return [end, next = 0]() mutable -> std::optional<int> {
    if (next < end) return next++;
    next = 0;
    return std::nullopt;
  };
}

TEST(Engine, FiresEventsInOrder) {
  Recorder run;
  run.note_outline();
  run.note({Event::GetBatchStarted, Event::GetBatchCompleted, Event::IterationStarted, Event::IterationCompleted});
  run.engine.run(std::vector{7}, {.max_epochs = 2});
  EXPECT_EQ(run.trace,
            "Started@0 EpochStarted@0 GetBatchStarted@0 GetBatchCompleted@0 IterationStarted@1 IterationCompleted@1 "
            "EpochCompleted@1 "
            "EpochStarted@1 GetBatchStarted@1 DataExhausted@1 GetBatchCompleted@1 IterationStarted@2 "
            "IterationCompleted@2 EpochCompleted@2 Completed@2");
}

TEST(Engine, StateHoldsCountersBatchOutputAndTimes) {
  Recorder run;
  Seconds time{0};
  run.engine.set_clock([&] { return time; });
  run.engine.on(Event::IterationStarted, [&](Engine<int, int>& engine) {
    time += Seconds(1);
    EXPECT_TRUE(throws([&] { engine.output(); }, {"no output now"}));
  });
  run.engine.on(Event::IterationCompleted,
                [](Engine<int, int>& engine) { EXPECT_EQ(engine.output(), engine.batch() * 10); });
  const auto& state = run.engine.run(iota(0, 3), {.max_epochs = 2});
  EXPECT_EQ(std::tuple(state.iteration, state.epoch, state.epoch_length, state.max_epochs), std::tuple(6, 2, 3, 2));
  EXPECT_EQ(std::pair(state.times.epoch, state.times.run), std::pair(Seconds(3), Seconds(6)));
  EXPECT_EQ(run.engine.output_values(), (NamedValues{{"output", 20}}));
}

TEST(Engine, ALimitOnIterationsEndsTheRun) {
  for (const auto& [limit, ending] : {std::pair(4, "EpochStarted@3 DataExhausted@3 Terminate@4 Completed@4"),
                                      std::pair(3, "EpochCompleted@3 Completed@3")}) {
    Recorder run;
    run.note_outline();
    run.engine.run(iota(0, 3), {.max_iterations = limit});
    EXPECT_TRUE(run.trace.ends_with(ending)) << run.trace;
  }
  EXPECT_TRUE(throws([] { Recorder().engine.run(iota(0, 3), {.max_epochs = 0}); }, {"max_epochs must be 1 or more"}));
}

TEST(Engine, ThePositionInTheDataCarriesAcrossEpochs) {
  Recorder finite;
  finite.engine.run(iota(0, 5), {.max_epochs = 3, .epoch_length = 3});
  EXPECT_EQ(finite.batches, (Counts{0, 1, 2, 3, 4, 0, 1, 2, 3}));
  Recorder endless;
  endless.engine.run(iota(0), {.max_epochs = 2, .epoch_length = 2});
  EXPECT_EQ(endless.batches, (Counts{0, 1, 2, 3}));
}

TEST(Engine, LearnsAnUnknownEpochLength) {
  const auto check = [](auto data) {
    Recorder run;
    run.note_outline();
    run.engine.on(Event::IterationCompleted.once(2), [](auto& engine) { EXPECT_FALSE(engine.state().epoch_length); });
    EXPECT_EQ(run.engine.run(data, {.max_epochs = 2}).epoch_length, 2);
    EXPECT_EQ(run.batches, (Counts{0, 1, 0, 1}));
    EXPECT_EQ(run.trace,
              "Started@0 EpochStarted@0 EpochCompleted@2 EpochStarted@2 DataExhausted@2 EpochCompleted@4 Completed@4");
  };
  check(counting_to(2));
  check(std::forward_list{0, 1});
}

TEST(Engine, EmptyDataIsAnError) {
  EXPECT_TRUE(throws([] { Recorder().engine.run(std::vector<int>()); }, {"the data is empty"}));
  EXPECT_TRUE(throws([] { Recorder().engine.run(counting_to(0)); }, {"the data is empty"}));
  auto only_once = [left = 2]() mutable { return left-- > 0 ? std::optional(1) : std::nullopt; };
  EXPECT_TRUE(throws([&] { Recorder().engine.run(only_once, {.max_epochs = 2}); }, {"when it is started again"}));
}

TEST(Engine, TakesBatchesAndOutputsThatCannotBeCopied) {
  Engine<std::unique_ptr<int>, std::unique_ptr<int>> engine(
      [](std::unique_ptr<int>& batch) { return std::move(batch); });
  const auto& state = engine.run([] { return std::optional(std::make_unique<int>(5)); }, {.max_iterations = 2});
  EXPECT_EQ(**state.output, 5);
}

TEST(Filters, ReadTheCounter) {
  const Event event = Event::IterationCompleted;
  EXPECT_EQ(firings(event.every(4), 10), (Counts{4, 8}));
  EXPECT_EQ(firings(event.once({2, 9}), 10), (Counts{2, 9}));
  EXPECT_EQ(firings(event.before(3), 10), (Counts{1, 2}));
  EXPECT_EQ(firings(event.after(8), 10), (Counts{9, 10}));
  EXPECT_EQ(firings(event.every(5).after(8).before(25), 40), (Counts{9, 14, 19, 24}));
  EXPECT_EQ(firings(event.when([](const State& state, int64_t count) { return count == *state.epoch_length - 1; }), 10),
            (Counts{9}));
}

TEST(Filters, ThatMakeNoSenseAreRefused) {
  const Event event = Event::EpochCompleted;
  EXPECT_TRUE(throws([&] { std::ignore = event.every(0); }, {"EpochCompleted.every()", "not 0"}));
  EXPECT_TRUE(throws([&] { std::ignore = event.after(-1); }, {"not -1"}));
  EXPECT_TRUE(throws([&] { std::ignore = event.before(0); }, {"not 0"}));
  EXPECT_TRUE(throws([&] { std::ignore = event.once({3, 0}); }, {"[3, 0]"}));
  EXPECT_TRUE(throws([&] { std::ignore = event.after(5).before(6); }, {"never"}));
  EXPECT_TRUE(throws([&] { std::ignore = event.before(1); }, {"never"}));
  EXPECT_TRUE(throws([&] { std::ignore = event.once(3).every(2); }, {"contradicts"}));
  EXPECT_TRUE(throws([&] { std::ignore = event.every(3).every(2); }, {"contradicts"}));
  EXPECT_TRUE(throws([&] { std::ignore = event.every(2).once({3}); }, {"cannot be combined"}));
}

TEST(Filters, AlternativesEachFireForThemselves) {
  const Event event = Event::IterationStarted;
  EXPECT_EQ(firings(event.once(1) | event.once(1), 15), (Counts{1, 1}));
  EXPECT_EQ(firings(event.once(1) | event.once(10), 15), (Counts{1, 10}));
  EXPECT_EQ(firings(event.once(1) | event.every(3), 15), (Counts{1, 3, 6, 9, 12, 15}));
}

TEST(Handlers, RunInOrderAndCanBeAddedAndRemovedWhileFiring) {
  Recorder run;
  std::string calls;
  HandlerHandle self;
  HandlerHandle later;
  self = run.engine.on(Event::IterationCompleted | Event::Completed, "a", [&](EngineBase& engine) {
    calls += 'a';
    if (engine.state().iteration < 2) return;
    self.remove();
    later.remove();
    for (int i = 0; i < 20; ++i) engine.on(Event::IterationCompleted, [&, i] { calls += i == 0 ? "d" : ""; });
  });
  later = run.engine.on(Event::IterationCompleted, [&] { calls += 'b'; });
  run.engine.on(Event::IterationCompleted, [&] { calls += "c"; });
  run.engine.run(iota(0, 4));
  EXPECT_EQ(calls, "abcaccdcd");
}

TEST(Handlers, UsersFireAndFilterTheirOwnEvents) {
  const Event twice("twice");
  const Event by_iteration("by iteration", Event::Counter::Iteration);
  Engine<int> engine([&](Engine<int>& running, int /*batch*/) {
    running.fire(twice);
    running.fire(twice);
  });
  Counts seen;
  engine.on(Event("twice").every(3), [&] { engine.fire(by_iteration); });
  engine.on(by_iteration.after(2), [&] { seen.push_back(engine.state().iteration); });
  engine.run(iota(0, 6));
  EXPECT_EQ(seen, (Counts{3, 5, 6}));
  EXPECT_TRUE(throws([] { Event("twice", Event::Counter::Epoch); }, {"'twice' already exists"}));
  EXPECT_TRUE(throws([] { Event("Completed"); }, {"built in", "Event::Completed"}));
}

TEST(Handlers, ObserveExceptionsButCannotSwallowThem) {
  Recorder run;
  std::string observed;
  run.engine.on(Event::IterationStarted.once(2), [] { throw std::out_of_range("the cause"); });
  run.engine.on(Event::ExceptionRaised, [&](auto& engine) {
    observed = detail::message_of(engine.state().exception);
    throw std::logic_error("another");
  });
  EXPECT_THROW(run.engine.run(iota(0, 3)), std::out_of_range);
  EXPECT_EQ(observed, "the cause");
}

TEST(Stops, TerminateEpochRestartsTheData) {
  Recorder run;
  run.note_outline();
  run.engine.on(Event::IterationStarted.once(14), [](auto& engine) { engine.terminate_epoch(); });
  EXPECT_EQ(run.engine.run(iota(0, 10), {.max_epochs = 3}).iteration, 24);
  EXPECT_EQ(Counts(run.batches.begin() + 12, run.batches.begin() + 16), (Counts{2, 3, 0, 1}));
  EXPECT_TRUE(holds(run.trace, {"TerminateSingleEpoch@14 EpochCompleted@14 EpochStarted@14 EpochCompleted@24"}));
}

TEST(Stops, InterruptGoesOnInPlace) {
  Recorder run;
  run.note_outline();
  run.engine.on(Event::IterationStarted.once(2), [](auto& engine) { engine.interrupt(); });
  auto data = counting_to(3);
  EXPECT_EQ(run.engine.run(data, {.max_epochs = 2}).iteration, 2);
  run.engine.run(data);
  EXPECT_EQ(run.batches, (Counts{0, 1, 2, 0, 1, 2}));
  EXPECT_EQ(run.trace,
            "Started@0 EpochStarted@0 Interrupt@2 EpochCompleted@3 EpochStarted@3 DataExhausted@3 EpochCompleted@6 "
            "Completed@6");
}

TEST(Stops, ARunGoesOnWithTheNextUnseenBatch) {
  Recorder first;
  first.engine.on(Event::IterationStarted.once(4), [](auto& engine) { engine.terminate(); });
  first.engine.run(iota(0, 3), {.max_epochs = 3});
  first.engine.state().metrics["best"] = 0.5;
  first.engine.state().parameter_history["lr"] = {{1, 2}, {3, 4}};

  Recorder restored;
  restored.note_outline();
  restored.engine.load_state_dict(first.engine.state_dict());
  const auto& state = restored.engine.run(iota(0, 3), {.max_epochs = 3});
  EXPECT_EQ(restored.batches, (Counts{1, 2, 0, 1, 2}));
  EXPECT_TRUE(restored.trace.starts_with("Started@4 EpochCompleted@6")) << restored.trace;
  EXPECT_EQ(state.metrics.at("best"), 0.5);
  EXPECT_EQ(state.parameter_history, first.engine.state().parameter_history);

  first.engine.run(iota(0, 3));
  EXPECT_EQ(first.batches, (Counts{0, 1, 2, 0, 1, 2, 0, 1, 2}));
}

TEST(Stops, ARunThatWasEndedInItsLastEpochGoesOnUnlessItsDataIsOther) {
  for (const int length : {10, 4}) {
    Recorder run;
    run.engine.on(Event::IterationCompleted.once(15), [](auto& engine) { engine.terminate(); });
    run.engine.run(iota(0, 10), {.max_epochs = 2});
    EXPECT_EQ(run.engine.run(iota(0, length), {.max_epochs = 2}).resumed, length == 10);
    EXPECT_EQ(run.batches.size(), length == 10 ? 20U : 15U + 8U);
  }
}

TEST(Stops, AFinishedRunStartsAgainUnlessItsLimitIsRaised) {
  Recorder run;
  run.engine.run(iota(0, 2));
  EXPECT_FALSE(run.engine.run(iota(0, 3)).resumed);
  EXPECT_EQ(run.engine.run(iota(0, 3), {.max_epochs = 2}).iteration, 6);
  EXPECT_EQ(run.engine.run(iota(10, 12), {.max_epochs = 3}).iteration, 8);
  EXPECT_EQ(run.batches, (Counts{0, 1, 0, 1, 2, 0, 1, 2, 10, 11}));
}

TEST(Stops, ALiveGeneratorIsNotSkippedAheadButANewOneIs) {
  Recorder run;
  auto data = counting_to(100);
  run.engine.run(data, {.max_iterations = 2});
  run.engine.run(data, {.max_iterations = 4});
  EXPECT_EQ(run.batches, (Counts{0, 1, 2, 3}));
  Recorder restored;
  restored.engine.load_state_dict(run.engine.state_dict());
  restored.engine.run(counting_to(100), {.max_iterations = 6});
  EXPECT_EQ(restored.batches, (Counts{4, 5}));
}

std::optional<int> always_seven() {
  return 7;
}

TEST(Engine, RunsOverAPlainFunction) {
  EXPECT_EQ(Recorder().engine.run(always_seven, {.max_iterations = 2}).output, 70);
}

bool is_last_rank() {
  return world().rank() == last_rank();
}

TEST(RanksEngine, AllStopWhenOneAsks) {
  for (const auto& [trigger, ending] :
       {std::pair(Event::GetBatchStarted.once(4), "EpochStarted@3 DataExhausted@3 Terminate@5 Completed@5"),
        std::pair(Event::IterationCompleted.once(5), "EpochStarted@3 DataExhausted@3 Terminate@5 Completed@5"),
        std::pair(Event::EpochStarted.once(2), "EpochStarted@3 Terminate@3 Completed@3"),
        std::pair(Event::EpochCompleted.once(1), "Terminate@3 Completed@3")}) {
    Recorder run(world());
    run.note_outline();
    if (world().rank() == std::min(1, world().size() - 1))
      run.engine.on(trigger, [](auto& engine) { engine.terminate(); });
    run.engine.run(iota(0, 3), {.max_epochs = 5});
    EXPECT_EQ(run.trace, concat("Started@0 EpochStarted@0 EpochCompleted@3 ", ending));
  }
}

TEST(RanksEngine, AllEndTheEpochOrPauseWhenOneAsks) {
  Recorder run(world());
  if (is_last_rank()) run.engine.on(Event::IterationStarted.once(2), [](auto& engine) { engine.terminate_epoch(); });
  run.engine.on(Event::IterationCompleted.once(3), on_rank_zero, [](auto& engine) { engine.interrupt(); });
  EXPECT_EQ(run.engine.run(iota(0, 3), {.max_epochs = 2}).iteration, 3);
  run.engine.run(iota(0, 3));
  EXPECT_EQ(run.batches, (Counts{0, 1, 0, 1, 2}));
}

TEST(RanksEngine, HandlersRunWhereTheyBelong) {
  Recorder run(world());
  std::array<int, 3> calls{};
  run.engine.on(Event::Completed, [&] { ++calls[0]; });
  run.engine.on(Event::Completed, on_rank_zero, [&] { calls[1] += world().rank() + 1; });
  run.engine.on(Event::Completed, on_each_node, [&] { calls[2] += world().local_rank() + 1; });
  run.engine.run(iota(0, 1));
  EXPECT_EQ(world().all_reduce(calls[0]), world().size());
  EXPECT_EQ(world().all_reduce(calls[1]), 1);
  EXPECT_EQ(world().all_reduce(calls[2]), world().node_count());
}

TEST(RanksEngine, ACollectiveInANarrowScopeThrowsAndNamesTheHandler) {
  const World leaders = world().split(world().local_rank() == 0 ? 0 : 1);
  Recorder run(world());
  int checks = 0;
  run.engine.on(Event::Completed, {on_rank_zero, "plot"}, [&] {
    EXPECT_TRUE(throws([] { std::ignore = world().all_reduce(1.0); }, {"all_reduce(sum", "the rank-0 handler 'plot'"}));
    EXPECT_TRUE(throws([] { std::ignore = world().barrier_async(); }, {"'plot'"}));
    EXPECT_TRUE(throws([] { Recorder(world()).engine.run(iota(0, 1)); }, {"'plot'"}));
    EXPECT_EQ(Recorder(World::alone()).engine.run(iota(0, 2)).iteration, 2);
    ++checks;
  });
  run.engine.on(Event::Completed, on_each_node, [&] {
    EXPECT_TRUE(throws([] { world().barrier(); }, {"the per-node handler added at engine_test.cpp:"}));
    EXPECT_EQ(leaders.all_reduce(1), world().node_count());
  });
  run.engine.run(iota(0, 1));
  EXPECT_EQ(world().all_reduce(checks), 1);
}

TEST(RanksEngine, UnevenDataIsRefusedOrStopsAtTheShortestOrIsFilled) {
  const int own = is_last_rank() ? 3 : 5;
  const auto check = [&](auto data) {
    Recorder shortest(world());
    shortest.engine.set_uneven_data(UnevenData::StopAtShortest);
    shortest.engine.run(data, {.max_epochs = 2});
    EXPECT_EQ(shortest.batches, (Counts{1, 2, 3, 1, 2, 3}));
    if (world().size() > 1) {
      const char* const lengths =
          std::ranges::sized_range<decltype(data)> ? "has 3 batches and rank 0 has 5" : "after 3 batches on 1 of";
      EXPECT_TRUE(throws([&] { Recorder(world()).engine.run(data); }, {lengths, "set_uneven_data"}));
    } else {
      EXPECT_EQ(Recorder(world()).engine.run(data).iteration, 3);
    }

    Recorder filled(world());
    filled.engine.set_uneven_data(UnevenData::EmptyBatches);
    filled.engine.run(data);
    EXPECT_EQ(filled.batches, world().size() == 1 ? (Counts{1, 2, 3})
                              : is_last_rank()    ? (Counts{1, 2, 3, 0, 0})
                                                  : (Counts{1, 2, 3, 4, 5}));
  };
  check(iota(1, own + 1));
  check(iota(1) | std::views::take_while([own](int value) { return value <= own; }));
  EXPECT_TRUE(throws([] { Recorder(world()).engine.run(iota(0, is_last_rank() ? 0 : 5)); },
                     {world().size() == 1 ? "empty" : "EmptyBatches"}));
}

}  // namespace
}  // namespace lockstep::testing
