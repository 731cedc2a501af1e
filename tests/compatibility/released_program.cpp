// A program that was written against release 0.1.0, which also wrote its checkpoints and results in
// tests/fixtures/released. Never edit it to follow the library: it has to go on building and resuming as it is.

#include <ATen/ops/arange.h>
#include <ATen/ops/linspace.h>
#include <torch/nn/module.h>
#include <torch/optim/adam.h>

#include "released_manual.h"

namespace {

using lockstep::Event;

struct Model : torch::nn::Module {
  explicit Model(at::ScalarType type)
      : hidden(register_parameter("hidden", at::linspace(-3, 40, 66).sin().view({6, 11}).to(type))),
        head(register_parameter("head", at::linspace(-2, 70, 33).cos().view({11, 3}).to(type))) {}

  [[nodiscard]] at::Tensor forward(const at::Tensor& inputs) const {
    return inputs.matmul(hidden.to(at::kFloat)).tanh().matmul(head.to(at::kFloat));
  }

  at::Tensor hidden, head;
};

class MeanScore : public lockstep::Metric {
  void accumulate(const at::Tensor& predictions, const at::Tensor& /*targets*/) override {
    add("sum", predictions.sum());
    add("count", static_cast<double>(predictions.numel()));
  }

  [[nodiscard]] lockstep::MetricValue finish(const lockstep::TensorMap& totals) const override {
    return mean(totals.at("sum"), totals.at("count"));
  }
};

/// A handler with state, which lowers the learning rate.
struct Decay {
  int64_t steps = 0;

  void attach_to(lockstep::EngineBase& engine) {
    engine.on(lockstep::kOptimizerStepped, [this](lockstep::EngineBase& running) {
      running.optimizer()->set_learning_rate(0, 0.5 / static_cast<double>(10 + ++steps));
    });
  }

  [[nodiscard]] lockstep::StateDict state_dict() const {
    lockstep::StateDict state;
    state.set("steps", steps);
    return state;
  }

  void load_state_dict(const lockstep::StateDict& state) { steps = state.get<int64_t>("steps"); }
};

void train_with(lockstep::DataParallel<std::shared_ptr<Model>>& model, lockstep::Optimizer& optimizer,
                const std::filesystem::path& out, int64_t iterations) {
  const lockstep::World& world = model.world();
  const lockstep::TensorDataset samples(at::arange(58 * 6).view({58, 6}).mul(0.7).sin(), at::arange(58).remainder(3));
  auto trainer = lockstep::supervised_trainer(model, optimizer, lockstep::cross_entropy,
                                              {.accumulation_steps = 2, .max_grad_norm = 1.0});
  trainer.attach(Decay());
  trainer.attach("accuracy", lockstep::Accuracy());
  trainer.attach("score", MeanScore());
  trainer.attach(lockstep::Checkpointer({.folder = out / "checkpoints", .resume = true}));
  trainer.on(Event::Started, [&] { lockstep::log::info("from iteration ", trainer.state().iteration); });
  trainer.run(lockstep::DataLoader(world, samples, {.global_batch_size = 6, .shuffle = true}),
              {.max_iterations = iterations});
  if (world.rank() == 0) lockstep::save_weights(model, out / "model.safetensors");
}

}  // namespace

int main(int argc, char** argv) {
  const std::string_view page = argc > 1 ? argv[1] : "";
  if (page == "readme") return readme::main(argc, argv);
  if (page == "tutorial_loop") return tutorial_loop::main(argc, argv);
  if (page == "tutorial_engine") return tutorial_engine::main(argc, argv);

  std::filesystem::path out;
  std::string kind;
  int64_t iterations = 24;
  lockstep::Flags flags;
  flags.add("--out", out, "");
  flags.add("--kind", kind, "", {"sgd", "adamw", "bfloat16", "torch"});
  flags.add("--iterations", iterations, "");
  return lockstep::run(argc, argv, flags, [&](lockstep::World& world) {
    const auto module = std::make_shared<Model>(kind == "bfloat16" ? at::kBFloat16 : at::kFloat);
    lockstep::DataParallel model(world, module, {.bucket_bytes = 64});
    if (kind == "sgd") {
      lockstep::SGD optimizer(model, {{{model->hidden}, {.lr = 0.05, .momentum = 0.9}}, {{model->head}, {.lr = 0.1}}});
      optimizer.options(0).nesterov = true;
      train_with(model, optimizer, out, iterations);
    } else if (kind == "torch") {
      torch::optim::Adam adam(model.parameters(), 0.05);
      lockstep::TorchOptimizer optimizer(model, adam);
      train_with(model, optimizer, out, iterations);
    } else {
      lockstep::AdamW optimizer(model, {.lr = 0.05, .beta2 = 0.99});
      train_with(model, optimizer, out, iterations);
    }
  });
}
