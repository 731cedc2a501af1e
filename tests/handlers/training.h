#pragma once

#include <functional>
#include <stdexcept>

#include <ATen/ops/dropout.h>

#include <lockstep/distributed/optim/adam.h>
#include <lockstep/engine/data/data_loader.h>
#include <lockstep/engine/supervised.h>
#include <lockstep/handlers/checkpointer.h>

#include "support/models.h"

namespace lockstep::testing {

/// A trainer with two parameter groups, dropout and epochs of 5 batches, for handlers to attach to.
struct SmallTraining {
  explicit SmallTraining(int64_t accumulation = 1)
      : accumulation_steps(accumulation),
        model((world().set_seed(0), world()), Net()),
        optimizer(model,
                  {{{model->first, model->bias}, {.lr = 0.01}}, {{model->second, model->heads[0]}, {.lr = 0.02}}}),
        loader(world(), TensorDataset(inputs(), inputs().select(1, 0).gt(0).to(at::kLong)),
               {.global_batch_size = 8, .shuffle = true}),
        trainer(make_trainer()) {}

  static at::Tensor inputs() { return seeded({40, Net::kInputs}, 1); }

  SupervisedEngine make_trainer() {
    return supervised_trainer(model, optimizer, cross_entropy,
                              {.accumulation_steps = accumulation_steps, .forward = [this](const at::Tensor& batch) {
                                 return model(at::dropout(batch, 0.1, true));
                               }});
  }

  const State& run(int64_t epochs) { return trainer.run(loader, {.max_epochs = epochs}); }

  /// Resumes from `folder`, and saves there after `iteration` and at the end.
  void keep_checkpoints(const TemporaryFolder& folder, int64_t iteration = 1000) {
    trainer.attach(Checkpointer({.folder = folder.path(), .resume = true, .every_iterations = iteration}));
  }

  int64_t accumulation_steps;
  DataParallel<Net> model;
  AdamW optimizer;
  DataLoader<Batch> loader;
  SupervisedEngine trainer;
};

inline void expect_same_state(const StateDict& actual, const StateDict& expected) {
  const TensorMap& tensors = actual.contents().tensors;
  EXPECT_EQ(tensors.size(), expected.contents().tensors.size());
  for (const auto& [name, tensor] : expected.contents().tensors)
    EXPECT_TRUE(close(tensors.contains(name) ? tensors.at(name) : at::Tensor(), tensor)) << name;
}

/// Checks that a run of 3 epochs with the handlers of `equip`, which crashes soon after a checkpoint at `iteration` and
/// is resumed, ends in the state of an uninterrupted one.
inline void expect_exact_resume(const std::function<void(SmallTraining&)>& equip, int64_t iteration,
                                int64_t accumulation = 1) {
  SmallTraining whole(accumulation);
  equip(whole);
  whole.run(3);

  const TemporaryFolder folder;
  {
    SmallTraining first(accumulation);
    first.keep_checkpoints(folder, iteration);
    equip(first);
    first.trainer.on(Event::IterationStarted.once(iteration + 2), [] { throw std::runtime_error("crash"); });
    EXPECT_TRUE(throws([&] { first.run(3); }, {"crash"}));
  }
  SmallTraining second(accumulation);
  second.keep_checkpoints(folder);
  equip(second);
  EXPECT_TRUE(second.run(3).resumed);
  expect_same_state(second.trainer.state_dict(), whole.trainer.state_dict());
  for (const auto& [name, part] : whole.trainer.tracked_states()) {
    SCOPED_TRACE(name);
    expect_same_state(second.trainer.tracked_states().at(name).save(), part.save());
  }
}

}  // namespace lockstep::testing
