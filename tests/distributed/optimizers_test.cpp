#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include <lockstep/distributed/optim/adam.h>
#include <lockstep/distributed/optim/sgd.h>
#include <lockstep/distributed/optim/torch_optimizer.h>

#include "support/models.h"
#include "support/operator_calls.h"

namespace lockstep::testing {
namespace {

namespace optim = torch::optim;

at::Tensor inputs_at(uint64_t step, at::ScalarType type) {
  return seeded({10, Net::kInputs}, step, type);
}

/// Head B is used at some steps only, and head C never, so step counts differ between parameters.
size_t head_at(uint64_t step) {
  return step % 3 == 1 ? 1 : 0;
}

void plain_backward(const Net& net, optim::Optimizer& optimizer, uint64_t step) {
  optimizer.zero_grad();
  mean_square(net.forward(inputs_at(step, net.first.scalar_type()), head_at(step))).backward();
}

void backward(DataParallel<Net>& model, uint64_t step) {
  const at::Tensor rows = own_rows(inputs_at(step, model->first.scalar_type()));
  model.backward(mean_square(model(rows, head_at(step))), rows.size(0));
}

void train(DataParallel<Net>& model, Optimizer& optimizer, uint64_t first_step, uint64_t end_step) {
  for (uint64_t step = first_step; step < end_step; ++step) {
    backward(model, step);
    optimizer.step();
    optimizer.zero_grad();
  }
}

void plain_train(const Net& net, optim::Optimizer& optimizer, uint64_t steps) {
  for (uint64_t step = 0; step < steps; ++step) {
    plain_backward(net, optimizer, step);
    optimizer.step();
  }
}

/// As a checkpoint carries it: rank 0's, through bytes, to every rank.
StateDict saved_state(const Optimizer& optimizer) {
  return StateDict(detail::decode_safetensors(
      world().broadcast(detail::EncodedSafetensors(optimizer.state_dict().contents()).bytes())));
}

constexpr std::array kPrecisions{std::pair(at::kFloat, 2e-5), std::pair(at::kDouble, 1e-12)};

TEST(RanksSgd, MatchesLibTorch) {
  for (const auto& [type, tolerance] : kPrecisions) {
    for (const SGDOptions& options :
         std::vector<SGDOptions>{{.lr = 0.3},
                                 {.lr = 0.1, .momentum = 0.9, .dampening = 0.2, .weight_decay = 0.05},
                                 {.lr = 0.1, .momentum = 0.8, .weight_decay = 0.01, .nesterov = true}}) {
      const Net reference(1, type);
      optim::SGD plain(reference.parameters(), optim::SGDOptions(options.lr)
                                                   .momentum(options.momentum)
                                                   .dampening(options.dampening)
                                                   .weight_decay(options.weight_decay)
                                                   .nesterov(options.nesterov));
      plain_train(reference, plain, 20);
      DataParallel model(world(), Net(1, type), kSmallBuckets);
      SGD optimizer(model, options);
      train(model, optimizer, 0, 20);
      expect_same_weights(model, reference, tolerance);
      expect_ranks_agree(model);
    }
  }
}

TEST(RanksAdamW, MatchesLibTorchWithGroups) {
  for (const auto& [type, tolerance] : kPrecisions) {
    const Net reference(1, type);
    const auto fast = optim::AdamWOptions(0.01).betas({0.8, 0.95}).eps(1e-6).weight_decay(0.1);
    optim::AdamW plain({optim::OptimizerParamGroup({reference.first, reference.bias, reference.second}),
                        optim::OptimizerParamGroup(reference.heads, std::make_unique<optim::AdamWOptions>(fast))});
    plain_train(reference, plain, 20);
    DataParallel model(world(), Net(1, type), kSmallBuckets);
    AdamW optimizer(model,
                    {{{model->first, model->bias, model->second}, {}}, {model->heads, {0.01, 0.8, 0.95, 1e-6, 0.1}}});
    train(model, optimizer, 0, 20);
    expect_same_weights(model, reference, tolerance);
    expect_ranks_agree(model);
    EXPECT_TRUE(close(model->heads[2], Net(1, type).heads[2]));
  }
}

TEST(RanksAdamW, UpdatesLargeAndSixteenBitParameters) {
  // The gradient is exact in every type, so only the parameter's own rounding differs from float32. It changes at each
  // step, since under a constant one any moments give the same update.
  for (const auto& [type, tolerance] :
       {std::pair(at::kFloat, 1e-6), std::pair(at::kHalf, 2e-3), std::pair(at::kBFloat16, 2e-2)}) {
    const at::Tensor start = seeded({70001}, 1, type);
    const at::Tensor expected = start.to(at::kFloat, false, true).requires_grad_();
    optim::AdamW plain({expected}, 0.1);
    DataParallel model(world(), module_of({{"w", start}}));
    AdamW optimizer(model, {.lr = 0.1});
    for (int step = 0; step < 3; ++step) {
      const at::Tensor slope = seeded({70001}, 2 + step).mul(8).round();
      expected.mutable_grad() = slope;
      plain.step();
      model.backward(model.parameters()[0].mul(slope.to(type)).sum(), 1);
      optimizer.step();
    }
    EXPECT_TRUE(close(model.parameters()[0].to(at::kFloat), expected, tolerance)) << type;
    const StateDict saved = saved_state(optimizer);
    const auto& moments = static_cast<optim::AdamWParamState&>(*plain.state().at(expected.unsafeGetTensorImpl()));
    EXPECT_TRUE(close(saved.get<at::Tensor>("state.w.exp_avg"), moments.exp_avg(), 1e-6)) << type;
    EXPECT_TRUE(close(saved.get<at::Tensor>("state.w.exp_avg_sq"), moments.exp_avg_sq(), 1e-6)) << type;
  }
}

TEST(RanksSharded, TheUpdateTakesTheRouteThatWasAskedFor) {
  DataParallel model(world(), Net());
  AdamW optimizer(model);
  const bool is_fused = operators_called([&] { train(model, optimizer, 0, 1); }).contains("aten::_fused_adamw_");
  EXPECT_EQ(world().all_reduce(is_fused, ReduceOp::Max), expects_aten);
}

TEST(RanksSharded, GradientsCanBeClippedReadAndEdited) {
  const Net reference;
  optim::SGD plain(reference.parameters(), 0.5);
  DataParallel model(world(), Net(), kSmallBuckets);
  SGD optimizer(model, {.lr = 0.5});
  for (uint64_t step = 0; step < 4; ++step) {
    plain_backward(reference, plain, step);
    backward(model, step);
    EXPECT_FALSE(model->first.mutable_grad().defined());  // Unlike grad(), it does not have them combined.
    if (step == 1 || step == 2) {
      double squares = 0;
      for (const at::Tensor& p : reference.parameters())
        squares += p.grad().defined() ? p.grad().square().sum().item<double>() : 0;
      for (const at::Tensor& p : reference.parameters())
        p.mutable_grad() = p.grad().defined() ? p.grad() * (0.01 / (std::sqrt(squares) + 1e-6)) : p.grad();
      EXPECT_NEAR(model.clip_grad_norm(0.01).item<double>(), std::sqrt(squares), 1e-6);
    }
    if (step >= 2) {
      model.finish_gradients();
      for (const Net* net : {&reference, &std::as_const(model.module())}) {
        net->first.mutable_grad().mul_(3);
        net->second.mutable_grad() = at::ones_like(net->second);
        net->bias.mutable_grad().reset();
      }
    }
    plain.step();
    optimizer.step();
    model.finish_gradients();  // A logger reads them after the step.
    expect_same_gradients(model, reference);
    expect_same_weights(model, reference, 1e-6);
  }
}

TEST(RanksSharded, SharesAModelWithOtherOptimizers) {
  const Net reference;
  optim::SGD plain(reference.parameters(), 0.2);
  plain_train(reference, plain, 4);
  for (const bool all_sharded : {true, false}) {
    DataParallel model(world(), Net(), kSmallBuckets);
    SGD trunk(model, {{{model->first, model->bias, model->second}, {.lr = 0.2}}});
    optim::SGD foreign(model->heads, 0.2);
    std::unique_ptr<Optimizer> heads = std::make_unique<TorchOptimizer>(model, foreign);
    if (all_sharded)
      heads = std::make_unique<SGD>(model, std::vector{ParameterGroup<SGDOptions>{model->heads, {.lr = 0.2}}});
    for (uint64_t step = 0; step < 4; ++step) {
      train(model, trunk, step, step + 1);
      heads->step();
    }
    expect_same_weights(model, reference, 1e-6);
  }
}

TEST(RanksSharded, AStepWithoutWeightChangesNothing) {
  DataParallel model(world(), Net());
  AdamW optimizer(model);
  model.backward({}, 0);
  optimizer.step();
  expect_same_weights(model, Net(), 0);
  EXPECT_FALSE(saved_state(optimizer).contains("state.first.step"));
}

TEST(RanksSharded, RefusesMistakes) {
  DataParallel model(world(), Net());
  EXPECT_TRUE(throws([&] { AdamW(model, {.lr = -1}); }, {"AdamW's lr", "-1"}));
  EXPECT_TRUE(throws([&] { AdamW(model, {.beta2 = 1}); }, {"beta2", "below 1"}));
  EXPECT_TRUE(throws([&] { SGD(model, {.nesterov = true}); }, {"nesterov"}));
  EXPECT_TRUE(throws([&] { SGD(model, {{{Net().first}, {}}}); }, {"not a parameter of its model"}));
  EXPECT_TRUE(throws([&] { SGD(model, {{{model->bias}, {}}, {{model->bias}, {}}}); }, {"'bias' is in both"}));

  SGD optimizer(model);
  EXPECT_TRUE(throws([&] { AdamW{model}; }, {"already belongs"}));
  EXPECT_TRUE(throws([&] { optimizer.options(5); }, {"no group 5"}));
  model.accumulate(mean_square(model(inputs_at(0, at::kFloat))), 1);
  EXPECT_TRUE(throws([&] { optimizer.step(); }, {"after accumulate()"}));
  backward(model, 0);
  if (world().size() == 1) return;
  if (world().rank() == 1) optimizer.set_learning_rate(0, 0.5);
  EXPECT_TRUE(throws([&] { optimizer.step(); }, {"on rank 1 differ", "learning rate"}));
  expect_same_weights(model, Net(), 0);
}

TEST(RanksSharded, StateIsSavedByNameWhateverTheLayout) {
  const auto make = [] { return module_of({{"kernel", seeded({5, 4, 3, 2}, 1)}, {"bias", seeded({40}, 2)}}); };
  const auto loss_of = [](const std::vector<at::Tensor>& p) {
    return p[0].mul(seeded({5, 4, 3, 2}, 3)).sin().sum() + p[1].cos().sum();
  };
  const auto step = [&](DataParallelBase& model, Optimizer& optimizer) {
    model.backward(loss_of(model.parameters()), 1);
    optimizer.step();
  };
  const auto reference = make();
  optim::AdamW plain(reference->parameters(), 0.1);
  const auto plain_step = [&] {
    plain.zero_grad();
    loss_of(reference->parameters()).backward();
    plain.step();
  };

  DataParallel first(world(), make(), {.channels_last = true});
  EXPECT_TRUE(first.parameters()[0].is_contiguous(at::MemoryFormat::ChannelsLast));
  AdamW first_optimizer(first, {.lr = 0.1});
  step(first, first_optimizer);
  plain_step();
  const StateDict saved = saved_state(first_optimizer);
  const auto& plain_state =
      static_cast<optim::AdamWParamState&>(*plain.state().at(reference->parameters()[0].unsafeGetTensorImpl()));
  EXPECT_TRUE(close(saved.get<at::Tensor>("state.kernel.exp_avg"), plain_state.exp_avg(), 1e-6));

  plain_step();
  for (const bool channels_last : {true, false}) {
    DataParallel second(world(), make(), {.bucket_bytes = 64, .channels_last = channels_last});
    AdamW second_optimizer(second, {.lr = 7});
    second.load_state_dict(first.state_dict());
    second_optimizer.load_state_dict(saved);
    step(second, second_optimizer);
    expect_same_weights(second, reference, 1e-6);
  }

  DataParallel other(world(), module_of({{"kernel", seeded({5}, 1)}, {"new", seeded({1}, 2)}}));
  EXPECT_TRUE(throws([&] { AdamW(other).load_state_dict(saved); },
                     {"'state.kernel.exp_avg' is float32[5, 4, 3, 2], but should be float32[5]",
                      "'state.new.group' is missing", "'state.bias.step' is unexpected"}));
}

template <class Kind, class Options>
void expect_state_survives(const Options& options) {
  const auto make = [&](const Net& net) {
    return Kind({optim::OptimizerParamGroup({net.first, net.bias, net.second}), optim::OptimizerParamGroup(net.heads)},
                options);
  };
  DataParallel original(world(), Net());
  Kind original_kind = make(original.module());
  TorchOptimizer original_optimizer(original, original_kind);
  original_optimizer.set_learning_rate(0, 0.004);
  original_optimizer.set_learning_rate(1, 0.02);
  train(original, original_optimizer, 0, 3);
  const StateDict saved = saved_state(original_optimizer);

  DataParallel restored(world(), Net(2));
  Kind restored_kind = make(restored.module());
  TorchOptimizer restored_optimizer(restored, restored_kind);
  restored.load_state_dict(original.state_dict());
  restored_optimizer.load_state_dict(saved);
  train(restored, restored_optimizer, 7, 8);  // This must not reach into `saved`.
  restored.load_state_dict(original.state_dict());
  restored_optimizer.load_state_dict(saved);
  restored_optimizer.load_state_dict(saved);
  EXPECT_EQ(restored_optimizer.learning_rate(0), 0.004);
  EXPECT_EQ(restored_optimizer.learning_rate(1), 0.02);

  train(original, original_optimizer, 3, 6);
  train(restored, restored_optimizer, 3, 6);
  expect_same_weights(restored, original, 0);
}

TEST(RanksTorchOptimizer, LoadingRestoresRatesMomentsAndStepCounts) {
  expect_state_survives<optim::Adam>(optim::AdamOptions(0.5).amsgrad(true));
  expect_state_survives<optim::AdamW>(optim::AdamWOptions(0.5));
  expect_state_survives<optim::SGD>(optim::SGDOptions(0.5).momentum(0.9));
  expect_state_survives<optim::RMSprop>(optim::RMSpropOptions(0.5).momentum(0.5).centered(true));
  expect_state_survives<optim::Adagrad>(optim::AdagradOptions(0.5).lr_decay(0.1));
}

TEST(RanksTorchOptimizer, RefusesStateThatItCannotKeepOrThatDoesNotFit) {
  const DataParallel model(world(), Net());
  struct Unknown : optim::Optimizer {
    using optim::Optimizer::Optimizer;
    at::Tensor step(LossClosure /*closure*/) override { return {}; }
  };
  Unknown unknown(model.parameters(), std::make_unique<optim::SGDOptions>(1));
  EXPECT_TRUE(throws([&] { std::ignore = TorchOptimizer(model, unknown).state_dict(); }, {"cannot save", "Unknown"}));
  optim::Adam one({optim::OptimizerParamGroup({model->first}), optim::OptimizerParamGroup({model->bias})});
  optim::Adam swapped({optim::OptimizerParamGroup({model->bias}), optim::OptimizerParamGroup({model->first})});
  EXPECT_TRUE(throws([&] { TorchOptimizer(model, swapped).load_state_dict(TorchOptimizer(model, one).state_dict()); },
                     {"'state.bias.group' is 1, but should be 0"}));
}

TEST(RanksTorchOptimizer, StepsWhileAShardedOneIsAliveAndRefusesMistakes) {
  const Net reference;
  optim::SGD plain(reference.parameters(), 0.2);
  plain_train(reference, plain, 2);
  DataParallel model(world(), Net());
  const AdamW earlier_phase(model);
  optim::SGD foreign(model.parameters(), 0.2);
  TorchOptimizer optimizer(model, foreign);
  train(model, optimizer, 0, 2);
  expect_same_weights(model, reference, 1e-6);

  EXPECT_TRUE(throws([&] { TorchOptimizer(model, plain); }, {"not a parameter of its model"}));
  if (world().size() == 1) return;
  if (world().rank() == 1) optimizer.set_learning_rate(0, 0.5);
  EXPECT_TRUE(throws([&] { train(model, optimizer, 2, 3); }, {"0.5 on rank 1"}));
}

}  // namespace
}  // namespace lockstep::testing
