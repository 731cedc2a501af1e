// Learns which quadrant a point lies in. Run it alone, or as: lockstep launch -n 2 ./starter

#include <torch/nn/modules/linear.h>

#include <lockstep/lockstep.h>

int main(int argc, char** argv) {
  return lockstep::run(argc, argv, [](lockstep::World& world) {
    // Every rank holds the same data, and the loader gives each its share of a batch.
    const at::Tensor points = at::cartesian_prod({at::linspace(-1, 1, 64), at::linspace(-1, 1, 64)});
    const at::Tensor quadrants = points.select(1, 0).gt(0) * 2 + points.select(1, 1).gt(0);
    const lockstep::DataLoader data(world, lockstep::TensorDataset(points, quadrants),
                                    {.global_batch_size = 64, .shuffle = true});

    const lockstep::DataParallel model(world, torch::nn::Linear(2, 4));
    lockstep::AdamW optimizer(model, {.lr = 0.05});
    auto trainer = lockstep::supervised_trainer(model, optimizer, lockstep::cross_entropy);
    trainer.attach(lockstep::ProgressBar());
    trainer.run(data, {.max_epochs = 5});

    auto evaluator = lockstep::supervised_evaluator(model);
    evaluator.attach("accuracy", lockstep::Accuracy());
    evaluator.run(data);
    lockstep::log::info("Accuracy ", double(evaluator.state().metrics.at("accuracy")), " on ", world);
  });
}
