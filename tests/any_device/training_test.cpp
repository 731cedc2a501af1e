// Training on whatever the rank computes on, against plain LibTorch on the CPU.

#include <torch/nn/utils/clip_grad.h>
#include <torch/optim/adamw.h>
#include <torch/optim/sgd.h>

#include <lockstep/distributed/optim/adam.h>
#include <lockstep/distributed/optim/sgd.h>
#include <lockstep/distributed/optim/torch_optimizer.h>
#include <lockstep/engine/grad_scaler.h>

#include "support/models.h"

namespace lockstep::testing {
namespace {

namespace optim = torch::optim;

/// An optimizer of the model, and LibTorch's own of the reference, which should move alike.
struct Pair {
  Net reference;
  DataParallel<Net> model;
  std::unique_ptr<optim::Optimizer> plain;
  std::unique_ptr<optim::Optimizer> adapted;
  std::unique_ptr<Optimizer> optimizer;

  explicit Pair(std::string_view kind, const DataParallelOptions& options = kSmallBuckets)
      : model(world(), Net(), options) {
    const auto sgd = optim::SGDOptions(0.1).momentum(0.9).dampening(0.2).weight_decay(0.05);
    if (kind == "adamw") {
      plain = std::make_unique<optim::AdamW>(reference.parameters(), 0.01);
      optimizer = std::make_unique<AdamW>(model, AdamWOptions{.lr = 0.01});
      return;
    }
    plain = std::make_unique<optim::SGD>(reference.parameters(), sgd);
    if (kind == "sgd") {
      optimizer =
          std::make_unique<SGD>(model, SGDOptions{.lr = 0.1, .momentum = 0.9, .dampening = 0.2, .weight_decay = 0.05});
    } else {
      adapted = std::make_unique<optim::SGD>(model.parameters(), sgd);
      optimizer = std::make_unique<TorchOptimizer>(model, *adapted);
    }
  }

  static at::Tensor rows_at(int step) { return seeded({10, Net::kInputs}, step); }

  void plain_step(int step, std::optional<double> max_norm = {}) {
    plain->zero_grad();
    mean_square(reference.forward(rows_at(step), step % 2)).backward();
    if (max_norm) torch::nn::utils::clip_grad_norm_(reference.parameters(), *max_norm);
    plain->step();
  }

  /// The weight is a tensor, so on a GPU the host does not know it.
  void backward(int step, double factor = 1) {
    const at::Tensor rows = on_device(own_rows(rows_at(step)));
    model.backward(mean_square(model(rows, step % 2)) * factor, rows.new_full({}, rows.size(0)));
  }

  /// As a mean over no tokens is, its loss and every gradient of it are NaN.
  [[nodiscard]] std::pair<at::Tensor, at::Tensor> void_loss(int step) const {
    const at::Tensor none = on_device(at::zeros({}));
    return {model(on_device(rows_at(step)), step % 2).mul(none).sum() / none, none};
  }

  void finish_step() const {
    optimizer->step();
    optimizer->zero_grad();
  }
};

constexpr std::array kKinds{"adamw", "sgd", "torch"};

TEST(RanksTraining, MatchesLibTorchWithClippingAndVoidMicroBatches) {
  for (const char* kind : kKinds) {
    SCOPED_TRACE(kind);
    Pair pair(kind);
    EXPECT_EQ(pair.model->first.device(), world().device());
    for (int step = 0; step < 5; ++step) {
      const double loss = mean_square(pair.reference.forward(Pair::rows_at(step), step % 2)).item<double>();
      pair.plain_step(step, 0.5);
      for (int i = 0; i < 2; ++i)
        std::apply([&](const auto& nan, const auto& none) { pair.model.accumulate(nan, none); }, pair.void_loss(step));
      pair.backward(step);
      EXPECT_GT(pair.model.clip_grad_norm(0.5).item<double>(), 0);
      pair.finish_step();
      EXPECT_NEAR(pair.model.loss().item<double>(), loss, 1e-5);
    }
    expect_same_weights(pair.model, pair.reference, 3e-5);
    expect_ranks_agree(pair.model);
  }
}

TEST(RanksTraining, AStepWithoutWeightChangesNothingEvenAsTheFirst) {
  for (const char* kind : kKinds) {
    SCOPED_TRACE(kind);
    Pair pair(kind);
    for (int step = 0; step < 4; ++step) {
      std::apply([&](const auto& nan, const auto& none) { pair.model.backward(nan, none); }, pair.void_loss(step));
      pair.finish_step();
      EXPECT_TRUE(pair.model.loss().isnan().item<bool>());
      pair.plain_step(step);
      pair.backward(step);
      pair.finish_step();
    }
    expect_same_weights(pair.model, pair.reference, 3e-5);
    const StateDict state = pair.optimizer->state_dict();
    if (world().rank() == 0 && !pair.adapted) {
      EXPECT_EQ(state.get<int64_t>("state.first.step"), 4);
    }
  }
}

TEST(RanksTraining, GradientsAreDividedOnceWhateverReadsThemAfterAnUpdate) {
  for (const bool splits : {false, true}) {
    Net reference;
    mean_square(reference.forward(Pair::rows_at(0))).backward();
    DataParallel model(world(), Net(), kSmallBuckets);
    const std::vector<at::Tensor> all = model.parameters();
    const auto cut = splits ? all.begin() + 1 : all.end();
    SGD first(model, std::vector{ParameterGroup<SGDOptions>{{all.begin(), cut}, {.lr = 1}}});
    std::optional<SGD> second;
    if (splits) second.emplace(model, std::vector{ParameterGroup<SGDOptions>{{cut, all.end()}, {.lr = 1}}});

    const at::Tensor rows = on_device(own_rows(Pair::rows_at(0)));
    model.backward(mean_square(model(rows)), rows.new_full({}, rows.size(0)));
    first.step();
    if (second) second->step();
    model.finish_gradients();
    expect_same_gradients(model, reference);
    optim::SGD(reference.parameters(), 1).step();
    expect_same_weights(model, reference, 1e-6);
  }
}

TEST(RanksTraining, AnOverflowOnOneRankSkipsTheStepOnAll) {
  for (const char* kind : kKinds) {
    SCOPED_TRACE(kind);
    Pair pair(kind);
    std::optional<GradScaler> scaler(std::in_place, pair.model,
                                     GradScalerOptions{.initial_scale = 1024, .growth_interval = 2});
    std::vector<double> scales;
    for (int step = 0; step < 7; ++step) {
      const bool overflows = step == 0 || step == 4;
      if (!overflows) pair.plain_step(step, 0.5);
      pair.backward(step, overflows && world().rank() == world().size() - 1 ? 1e38 : 1);
      pair.model.clip_grad_norm(0.5);
      pair.finish_step();
      scales.push_back(scaler->scale());
      const StateDict saved = scaler->state_dict();
      scaler.emplace(pair.model, GradScalerOptions{.growth_interval = 2}).load_state_dict(saved);
    }
    EXPECT_EQ(scales, (std::vector<double>{512, 512, 1024, 1024, 512, 512, 1024}));
    EXPECT_EQ(scaler->skipped_steps(), 2);
    expect_same_weights(pair.model, pair.reference, 3e-5);
  }
}

TEST(RanksTraining, ModelsThatShareALossShareTheirScaler) {
  DataParallel first(world(), Net(1));
  DataParallel second(world(), Net(2));
  GradScaler scaler(first);
  EXPECT_TRUE(throws([&] { GradScaler{first}; }, {"already has a GradScaler"}));
  EXPECT_TRUE(throws([&] { GradScaler(second, {.backoff_factor = 1}); }, {"backoff_factor", "below 1, not 1"}));
  const at::Tensor rows = on_device(Pair::rows_at(0));
  const auto backward = [&] {
    first.backward(mean_square(first(rows)) + mean_square(second(rows)) * 1e38, 1, {.together_with = {second}});
  };
  EXPECT_TRUE(throws(backward, {"the same GradScaler"}));
  scaler.add_model(second);
  backward();
  EXPECT_FALSE(first->first.grad().defined());
  EXPECT_EQ(scaler.skipped_steps(), 1);
}

TEST(RanksTraining, CompressedGradientsAreRoundedAndTheSameOnAllRanks) {
  for (const auto& [compression, tolerance] :
       {std::pair(Precision::BFloat16, 4e-3), std::pair(Precision::Float16, 5e-4)}) {
    for (const char* kind : {"sgd", "torch"}) {
      Pair pair(kind, {.bucket_bytes = 512, .nominal_weight = 10, .compression = compression});
      mean_square(pair.reference.forward(Pair::rows_at(0))).backward();
      pair.backward(0);
      pair.model.finish_gradients();
      expect_same_gradients(pair.model, pair.reference, tolerance);
      if (world().size() > 1 && pair.adapted) {
        EXPECT_FALSE(close(pair.model->first.grad(), pair.reference.first.grad(), 1e-6));
      }
      pair.finish_step();
      expect_ranks_agree(pair.model);
    }
  }
}

TEST(RanksTraining, SixteenBitParametersKeepFloat32State) {
  for (const at::ScalarType type : {at::kHalf, at::kBFloat16}) {
    DataParallel model(world(), module_of({{"w", at::ones({300}, type)}}));
    AdamW optimizer(model, {.lr = 0.25, .weight_decay = 0});
    for (int step = 0; step < 2; ++step) {
      model.backward(model.parameters()[0].sum(), on_device(at::ones({})));
      optimizer.step();
    }
    EXPECT_TRUE(close(model.parameters()[0], at::full({300}, 0.5, type)));
    const StateDict state = optimizer.state_dict();
    if (world().rank() == 0) {
      EXPECT_TRUE(close(state.get<at::Tensor>("state.w.exp_avg"), at::full({300}, 0.19), 1e-6));
    }
  }
}

}  // namespace
}  // namespace lockstep::testing
