#pragma once

// The programs of the README and the tutorial of release 0.1.0, word for word, and the headers that its manual included
// by name, but for MPI's. Never edit them to follow the library.

#include <ATen/ops/arange.h>
#include <torch/optim/adamw.h>

#include <lockstep/distributed/optim/sharded_optimizer.h>
#include <lockstep/distributed/sync_batch_norm.h>
#include <lockstep/lockstep.h>

inline lockstep::TensorDataset train_set() {
  return lockstep::TensorDataset(at::arange(58 * 6).view({58, 6}).mul(0.7).sin(), at::arange(58).remainder(3));
}

inline lockstep::TensorDataset test_set() {
  return train_set();
}

// NOLINTBEGIN
namespace readme {
int main(int argc, char** argv) {
  return lockstep::run(argc, argv, [](lockstep::World& world) {
    lockstep::DataParallel model(world, lockstep::ExportedModel("model.pt2"));  // Or any torch::nn::Module.
    lockstep::AdamW optimizer(model, {.lr = 1e-3});
    lockstep::DataLoader train(world, train_set(), {.global_batch_size = 128, .shuffle = true});
    lockstep::DataLoader test(world, test_set(), {.global_batch_size = 1000});

    auto evaluator = lockstep::supervised_evaluator(model);
    evaluator.attach("accuracy", lockstep::Accuracy());
    evaluator.attach(lockstep::ProgressBar({.description = "Test"}));

    auto trainer = lockstep::supervised_trainer(model, optimizer, lockstep::cross_entropy);
    lockstep::attach_defaults(trainer, {.folder = "checkpoints", .resume = true});  // Progress, checkpoints and more.
    trainer.on(lockstep::Event::EpochCompleted, [&] { evaluator.run(test); });
    trainer.run(train, {.max_epochs = 3});
    if (world.rank() == 0) lockstep::save_weights(model, "model.safetensors");  // For Python's load_state_dict.
  });
}
}  // namespace readme

namespace tutorial_loop {
void train_alone(const at::Tensor& inputs, const at::Tensor& targets) {
  lockstep::ExportedModel net("model.pt2");
  torch::optim::AdamW optimizer(net.parameters(), 1e-3);
  for (int epoch = 0; epoch < 3; ++epoch) {
    for (const at::Tensor& rows : at::randperm(inputs.size(0)).split(128)) {
      optimizer.zero_grad();
      at::cross_entropy_loss(net.forward(inputs.index_select(0, rows)), targets.index_select(0, rows)).backward();
      optimizer.step();
    }
  }
}

int main(int argc, char** argv) {
  return lockstep::run(argc, argv, [](lockstep::World& world) {
    lockstep::DataParallel model(world, lockstep::ExportedModel("model.pt2"));
    torch::optim::AdamW optimizer(model.parameters(), 1e-3);
    lockstep::DataLoader train(world, train_set(), {.global_batch_size = 128, .shuffle = true});
    for (int epoch = 0; epoch < 3; ++epoch) {
      for (const lockstep::Batch& batch : train.pass(epoch)) {
        optimizer.zero_grad();
        model.backward(at::cross_entropy_loss(model(batch.inputs), batch.targets), batch.sample_count());
        optimizer.step();
      }
      lockstep::log::info("Epoch ", epoch, " ended with a loss of ", model.loss().item<double>());
    }
  });
}
}  // namespace tutorial_loop

namespace tutorial_engine {
int main(int argc, char** argv) {
  return lockstep::run(argc, argv, [](lockstep::World& world) {
    lockstep::DataParallel model(world, lockstep::ExportedModel("model.pt2"));
    lockstep::AdamW optimizer(model, {.lr = 1e-3});
    lockstep::DataLoader train(world, train_set(), {.global_batch_size = 128, .shuffle = true});
    lockstep::DataLoader test(world, test_set(), {.global_batch_size = 1000});

    auto evaluator = lockstep::supervised_evaluator(model);
    evaluator.attach("accuracy", lockstep::Accuracy());

    auto trainer = lockstep::supervised_trainer(model, optimizer, lockstep::cross_entropy);
    lockstep::attach_defaults(trainer, {.folder = "checkpoints", .resume = true});
    trainer.on(lockstep::Event::EpochCompleted, [&] {
      evaluator.run(test);
      lockstep::log::info("Accuracy ", double(evaluator.state().metrics.at("accuracy")));
    });
    trainer.run(train, {.max_epochs = 3});
    if (world.rank() == 0) lockstep::save_weights(model, "model.safetensors");
  });
}
}  // namespace tutorial_engine
// NOLINTEND
