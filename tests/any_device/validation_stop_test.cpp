// A signal that comes while one of the trainer's handlers is running an evaluator.

#include <csignal>
#include <ranges>

#include "handlers/training.h"
#include "support/sharded.h"

namespace lockstep::testing {
namespace {

/// Too large for a reserve to copy unless it must.
struct Ledger {
  at::Tensor sums = at::zeros({5000}, at::kDouble);

  [[nodiscard]] StateDict state_dict() const { return StateDict({.tensors = {{"sums", sums}}}); }
  void load_state_dict(const StateDict& state) { sums.copy_(state.get<at::Tensor>("sums")); }
};

struct ValidationPlan {
  Trigger when = Event::EpochCompleted;
  int64_t period = 1;  ///< In iterations, which the handler tests itself.
  int64_t accumulation = 1;
  Sharding sharding = Sharding::Optimizer;
  std::optional<bool> in_background = {};
  std::optional<int64_t> every_iterations = {};
  bool edits_ledger_first = false;
};

/// 2 epochs of 4 batches. The validation's handler changes the run before it evaluates, and those after it read both
/// the score and the step's output.
struct ValidatedRun {
  ValidatedRun(const ValidationPlan& plan, const std::filesystem::path& folder)
      : model((world().set_seed(0), world()), Net(), {.sharding = plan.sharding}),
        optimizer(model),
        trainer(supervised_trainer(
            model, optimizer, cross_entropy,
            {.accumulation_steps = plan.accumulation,
             .forward = [this](const at::Tensor& rows) { return model(at::dropout(rows, 0.2, true)); }})),
        evaluator(supervised_evaluator(model)) {
    trainer.attach(Checkpointer({.folder = folder,
                                 .resume = true,
                                 .every_iterations = plan.every_iterations,
                                 .in_background = plan.in_background}));
    trainer.track("ledger", ledger);
    trainer.attach(WeightAverage(model, {.decay = 0.5})).use_in(evaluator);
    evaluator.attach("loss", Loss(cross_entropy));
    trainer.on(plan.when, [this, plan] {
      if (trainer.state().iteration % plan.period != 0) return;
      optimizer.options().lr *= 0.9;
      at::rand({});  // It moves the dropout masks on.
      if (plan.edits_ledger_first) ledger.sums.add_(1);
      const double score = evaluator.run(tower_batches()).metrics.at("loss");
      ledger.sums[trainer.state().iteration].add_(score + trainer.output().loss.item<double>());
    });
    trainer.attach("accuracy", Accuracy());
    trainer.attach(History());
  }

  void run() { trainer.run(tower_batches(), {.max_epochs = 2}); }

  DataParallel<Net> model;
  AdamW optimizer;
  Ledger ledger;
  SupervisedEngine trainer;
  SupervisedEngine evaluator;
};

/// The last rank gets SIGTERM in the first of the 4 batches of the validation after iteration `signal_at`.
void expect_stop(const ValidationPlan& plan, int64_t signal_at, int64_t saved_at, int64_t validated_batches) {
  SCOPED_TRACE(detail::concat(plan.when.event().name(), ", signal at ", signal_at, ", saved at ", saved_at));
  const TemporaryFolder folder;
  {
    ValidatedRun stopped(plan, folder / "stopped");
    stopped.evaluator.on(Event::IterationStarted.once(1), [&] {
      if (stopped.trainer.state().iteration != signal_at || world().rank() != last_rank()) return;
      EXPECT_EQ(raise(SIGTERM), 0);
    });
    try {
      stopped.run();
      ADD_FAILURE() << "it ran on";
    } catch (const Stopped& stop) {
      EXPECT_TRUE(holds(stop.what(), {detail::concat("after iteration ", saved_at, ", and saved")}));
    }
    EXPECT_EQ(stopped.evaluator.state().iteration, validated_batches);
  }
  ValidatedRun whole(plan, folder / "whole");
  whole.run();
  ValidatedRun resumed(plan, folder / "stopped");
  resumed.trainer.on(Event::Started, [&] { EXPECT_EQ(resumed.trainer.state().iteration, saved_at); });
  resumed.run();
  expect_same_tensors(copies_of(weights_of(resumed.model)), copies_of(weights_of(whole.model)), 0);
  expect_same_state(resumed.trainer.state_dict(), whole.trainer.state_dict());
  for (const char* part : {"ledger", "History", "optimizer"})
    expect_same_state(resumed.trainer.tracked_states().at(part).save(), whole.trainer.tracked_states().at(part).save());
}

TEST(RanksValidationStop, AtAnEpochsEndWithOrWithoutMemoryForACopy) {
  expect_stop({}, 4, 3, 2);
  expect_stop({.sharding = Sharding::Parameters, .in_background = false}, 4, 4, 2);
}

TEST(ValidationStop, WhereverAHandlerRunsIt) {
  if (!world().device().is_cpu()) GTEST_SKIP() << "none of this depends on the device";
  expect_stop({.accumulation = 3, .edits_ledger_first = true}, 8, 7, 2);
  expect_stop({.every_iterations = 4}, 8, 8, 2);
  expect_stop({.when = Event::IterationCompleted.every(7), .accumulation = 2}, 7, 6, 2);
  expect_stop({.when = Event::IterationCompleted, .period = 3}, 6, 5, 2);
  expect_stop({.when = Event::Completed}, 8, 8, 2);
  // The state from before is gone, so the validation runs to its end.
  expect_stop({.in_background = false, .edits_ledger_first = true}, 4, 4, 4);
}

TEST(ValidationStop, AfterDataOfUnknownLengthInAHandlerThatCatchesErrors) {
  const TemporaryFolder folder;
  std::string seen;
  const auto run = [&](bool gets_signal) {
    Engine<int> trainer([&](int batch) { seen += std::to_string(batch); });
    Engine<int> evaluator([&](int /*batch*/) {
      seen += 'v';
      if (!std::exchange(gets_signal, false)) return;
      EXPECT_EQ(raise(SIGTERM), 0);
    });
    trainer.attach(Checkpointer({.folder = folder.path(), .resume = true}));
    trainer.on(Event::EpochCompleted, [&] {
      try {
        evaluator.run(std::vector<int>(3));
      } catch (const Error&) {
        seen += '!';
      }
    });
    auto odd = std::views::iota(0, 4) | std::views::filter([](int number) { return number % 2 == 1; });
    trainer.run(odd, {.max_epochs = 2});
  };
  EXPECT_THROW(run(true), Stopped);
  run(false);
  EXPECT_EQ(seen, "13vv!vvv13vvv");
}

}  // namespace
}  // namespace lockstep::testing
