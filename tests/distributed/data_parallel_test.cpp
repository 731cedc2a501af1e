#include <lockstep/distributed/data_parallel.h>

#include <cmath>

#include <ATen/record_function.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/jit/api/module.h>
#include <torch/optim/adam.h>
#include <torch/optim/sgd.h>

#include <lockstep/distributed/collectives/dispatch.h>
#include <lockstep/distributed/optim/adam.h>
#include <lockstep/distributed/optim/sgd.h>
#include <lockstep/distributed/step/step.h>
#include <lockstep/engine/supervised.h>

#include "support/models.h"

namespace lockstep::testing {
namespace {

const at::Tensor& inputs() {
  static const at::Tensor rows = seeded({11, Net::kInputs}, 99);
  return rows;
}

template <class Model>
void backward_on_own_rows(Model& model, const at::Tensor& rows = inputs()) {
  model.backward(mean_square(model(own_rows(rows))), own_rows(rows).size(0));
}

TEST(RanksDataParallel, StartsFromRankZerosWeightsAndBuffers) {
  const auto make = [](int seed) {
    Net net(seed);
    net.register_buffer("statistics", seeded({3}, seed));
    net.register_buffer("positions", seeded({1, 4}, seed).expand({2, 4}));
    net.bias.requires_grad_(false);
    return net;
  };
  expect_same_weights(DataParallel(world(), make(world().rank())), make(0), 0);
}

TEST(RanksDataParallel, RefusesModelsThatDiffer) {
  if (world().size() == 1) GTEST_SKIP() << "one rank cannot differ from itself";
  const bool is_odd_one = world().rank() == 1;
  const auto wrap = [](const std::vector<NamedTensor>& parameters) {
    return [=] { DataParallel(world(), module_of(parameters)); };
  };
  EXPECT_TRUE(throws(wrap({{"w", at::zeros({is_odd_one ? 3 : 2})}}),
                     {"rank 1 has parameter 'w' float32[3] where rank 0 has parameter 'w' float32[2]"}));
  std::vector<NamedTensor> parameters{{"w", at::zeros({2})}};
  if (is_odd_one) parameters.push_back({"extra", at::zeros({1})});
  EXPECT_TRUE(throws(wrap(parameters), {"rank 1 has parameter 'extra'", "nothing more"}));
}

TEST(RanksDataParallel, GradientsAreThoseOfOneProcess) {
  for (const int64_t rows : {11, 1}) {  // With one row, the other ranks have none, and their mean is NaN.
    for (const DataParallelOptions& options :
         {DataParallelOptions(), kSmallBuckets, DataParallelOptions{.overlap = false, .nominal_weight = 11}}) {
      const Net reference;
      const at::Tensor loss = mean_square(reference.forward(inputs().narrow(0, 0, rows)));
      loss.backward();
      DataParallel model(world(), Net(), options);
      backward_on_own_rows(model, inputs().narrow(0, 0, rows));
      expect_same_gradients(model, reference);
      EXPECT_NEAR(model.loss().item<double>(), loss.item<double>(), 1e-6);
    }
  }
}

uint64_t collectives_so_far() {
  detail::Job& job = detail::Dispatch::job(world());
  return job.executor().run([&] { return job.health().activity().serial; });
}

/// Passes a tensor on, and calls `action` in its backward pass.
struct Tap : torch::autograd::Function<Tap> {
  static inline std::function<void()> action;

  static at::Tensor forward(torch::autograd::AutogradContext* /*context*/, const at::Tensor& input) {
    return input.clone();
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* /*context*/,
                                                 torch::autograd::variable_list gradients) {
    action();
    return gradients;
  }
};

/// Counts the collectives that have started when the gradient of a `tanh` is computed. Unlike a hook, it is no part of
/// the graph.
uint64_t collectives_before_tanh_backward(const std::function<void()>& backward) {
  static thread_local uint64_t during = 0;
  const auto note = [](const at::RecordFunction& call) -> std::unique_ptr<at::ObserverContext> {
    if (call.name() == std::string_view("aten::tanh_backward")) during = collectives_so_far();
    return nullptr;
  };
  const uint64_t before = collectives_so_far();
  const at::CallbackHandle handle = at::addThreadLocalCallback(at::RecordFunctionCallback(note));
  backward();
  at::removeCallback(handle);
  return during - before;
}

TEST(RanksDataParallel, AnUnusedParameterHoldsBackNoBucket) {
  Tap::action = [] {};
  for (const bool has_custom_loss : {false, true}) {
    DataParallel model(world(),
                       module_of({{"early", at::zeros({9})}, {"late", at::ones({9})}, {"spare", at::ones({9})}}),
                       {.bucket_bytes = 1});
    const std::vector<at::Tensor> p = model.parameters();
    at::Tensor loss = p[0].view({3, 3}).t().tanh().mul(p[1].view({3, 3})).sum();
    if (world().rank() == 1) loss = loss + p[2].sum();
    if (has_custom_loss) loss = Tap::apply(loss);
    EXPECT_EQ(collectives_before_tanh_backward([&] { model.backward(loss, 1); }), world().size() > 1 ? 2U : 0U);
    EXPECT_TRUE(close(p[0].grad(), at::ones({9}), 1e-6));
    EXPECT_TRUE(close(p[2].grad(), world().size() > 1 ? at::ones({9}) / world().size() : at::Tensor(), 1e-6));
  }
}

TEST(RanksDataParallel, AParameterThatOnlyANestedPassReachesIsNotTakenForUnused) {
  for (const bool in_hook : {false, true}) {
    DataParallel model(world(), module_of({{"early", at::ones({1})}, {"late", at::ones({1})}}), {.bucket_bytes = 1});
    const at::Tensor nested = (model.parameters()[1] * 5).sum();
    Tap::action = [&] { nested.backward(); };
    const at::Tensor hidden = in_hook ? model.parameters()[0] * 1 : Tap::apply(model.parameters()[0]);
    if (in_hook) hidden.register_hook([&](const at::Tensor& /*gradient*/) { nested.backward(); });
    model.backward(hidden.sum(), 1);
    EXPECT_NEAR(model.parameters()[1].grad().item<double>(), 5, 1e-6);
  }
}

TEST(RanksDataParallel, SeldomListsTheParametersUnlessTheLossHasANewOne) {
  struct Counted : Net {
    [[nodiscard]] auto named_parameters() const { return ++listings, Net::named_parameters(); }
    mutable int listings = 0;
  };
  DataParallel model(world(), std::make_shared<Counted>());
  const int listings = model->listings;
  for (int micro_batch = 1; micro_batch < 20; ++micro_batch) model.accumulate(mean_square(model(inputs())), 1);
  model.backward(mean_square(model(inputs())), 1);
  EXPECT_EQ(model->listings - listings, 5);  // For micro-batches 1, 2, 4, 8 and 16.

  model.zero_grad();
  const at::Tensor late = model->register_parameter("late", at::ones({1}));
  EXPECT_TRUE(throws([&] { model.backward(mean_square(model(inputs()) * late), 1); }, {"now has 7"}));
  model->bias.set_data(model->bias.detach().clone());
  EXPECT_TRUE(throws([&] { backward_on_own_rows(model); }, {"'bias' was moved"}));
}

TEST(RanksDataParallel, BucketsTravelWhileBackwardRuns) {
  for (const bool overlap : {true, false}) {
    DataParallel model(world(), module_of({{"early", seeded({500}, 1)}, {"late", seeded({500}, 2)}}),
                       {.bucket_bytes = 512, .overlap = overlap});
    const at::Tensor hidden = model.parameters()[0].tanh();
    uint64_t during = 0;
    hidden.register_hook([&](const at::Tensor& /*gradient*/) { during = collectives_so_far(); });
    const uint64_t before = collectives_so_far();
    model.accumulate(model.parameters()[1].sum(), 1);
    EXPECT_EQ(collectives_so_far(), before);
    model.backward(hidden.mul(model.parameters()[1]).sum(), 1);
    EXPECT_EQ(during - before, overlap && world().size() > 1 ? 1U : 0U);
  }
}

TEST(RanksDataParallel, AParameterThatNoRankUsedIsLeftAlone) {
  const auto head_of = [](int rank, int step) { return static_cast<size_t>(step == 1 ? 0 : rank % 2); };
  const Net reference;
  torch::optim::SGD reference_optimizer(reference.parameters(),
                                        torch::optim::SGDOptions(0.1).weight_decay(0.1).momentum(0.9));
  DataParallel model(world(), Net(), kSmallBuckets);
  torch::optim::SGD optimizer(model.parameters(), torch::optim::SGDOptions(0.1).weight_decay(0.1).momentum(0.9));

  for (int step = 0; step < 3; ++step) {
    reference_optimizer.zero_grad();
    for (int rank = 0; rank < world().size(); ++rank) {
      (mean_square(reference.forward(inputs(), head_of(rank, step))) / world().size()).backward();
    }
    reference_optimizer.step();
    optimizer.zero_grad(/*set_to_none=*/step != 1);
    model.backward(mean_square(model(inputs(), head_of(world().rank(), step))), 11);
    expect_same_gradients(model, reference);
    optimizer.step();
  }
  expect_same_weights(model, reference, 1e-6);
  EXPECT_FALSE(model->heads[2].grad().defined());
  EXPECT_TRUE(close(model->heads[2], Net().heads[2]));
}

TEST(RanksDataParallel, MicroBatchesCountByTheirWeights) {
  // 10 tokens, none, and 100: on one rank, or dealt out so that ranks have different numbers of micro-batches.
  const at::Tensor tokens = seeded({110, Net::kInputs}, 5);
  const std::vector<at::Tensor> micro_batches = tokens.split_with_sizes({10, 0, 100});
  const Net reference;
  (reference.forward(tokens).square().mean(1).sum() / 110).backward();

  DataParallel model(world(), Net(), kSmallBuckets);
  for (int i = world().rank(); i < 3; i += world().size()) {
    model.accumulate(mean_square(model(micro_batches[i])), at::full({}, micro_batches[i].size(0)));
  }
  model.backward({}, 0);
  expect_same_gradients(model, reference);
}

TEST(RanksDataParallel, ARetainedGraphServesTwoMicroBatches) {
  const Net reference;
  mean_square(reference.forward(inputs())).mul(2).backward();
  DataParallel model(world(), Net());
  const at::Tensor loss = mean_square(model(inputs()));
  model.accumulate(loss, 1, {.retain_graph = true});
  model.backward(loss.mul(3), 1);
  expect_same_gradients(model, reference);
}

TEST(RanksDataParallel, AStepWithoutWeightHasNoGradient) {
  DataParallel model(world(), Net());
  backward_on_own_rows(model);
  model.zero_grad();
  model.backward(mean_square(model(inputs())) * NAN, 0);
  for (const at::Tensor& parameter : model.parameters()) EXPECT_FALSE(parameter.grad().defined());
  EXPECT_TRUE(model.loss().isnan().item<bool>());
}

TEST(RanksDataParallel, ZeroGradInTheMiddleOfAStepDropsItsWeightToo) {
  const Net reference;
  mean_square(reference.forward(inputs())).backward();
  for (const bool set_to_none : {true, false}) {
    DataParallel model(world(), Net());
    model.accumulate(mean_square(model(inputs() * 2, 1)), 1000);
    model->zero_grad(set_to_none);
    backward_on_own_rows(model);
    expect_same_gradients(model, reference);
  }
}

TEST(RanksDataParallel, ClipsAfterTheReduction) {
  // The mean of +10 and -2 is 4. Clipping each rank's first would give 0.
  DataParallel model(world(), module_of({{"w", at::zeros({1})}}));
  const at::Tensor weight = model.parameters().front();
  if (world().rank() == 0) model.accumulate(weight * 10, 1);
  model.backward(weight * -2, world().rank() == world().size() - 1 ? 1 : 0);
  EXPECT_NEAR(model.clip_grad_norm(1).item<double>(), 4, 1e-6);
  EXPECT_NEAR(weight.grad().item<double>(), 1, 1e-6);
}

TEST(RanksDataParallel, TiedFrozenAndMixedTypeParameters) {
  const auto make = [] {
    const at::Tensor tied = seeded({Net::kInputs, Net::kInputs}, 1);
    auto module = module_of({{"embedding", tied},
                             {"frozen", seeded({Net::kInputs}, 2)},
                             {"wide", seeded({Net::kInputs}, 3, at::kDouble)},
                             {"empty", at::zeros({0, 3})},
                             {"frozen_later", seeded({}, 4)},
                             {"head", tied}});
    module->parameters()[1].requires_grad_(false);
    return module;
  };
  const auto loss_of = [](const torch::nn::Module& module, const at::Tensor& rows) {
    const std::vector<at::Tensor> p = module.parameters();
    p[4].requires_grad_(false);
    return mean_square(rows.matmul(p[0]).add(p[1]).mul(p[4]).matmul(p[5].t()).mul(p[2]));
  };
  const auto reference = make();
  loss_of(*reference, inputs()).backward();
  DataParallel model(world(), make(), kSmallBuckets);
  EXPECT_EQ(model.parameters().size(), 5U);
  model.backward(loss_of(model.module(), own_rows(inputs())), own_rows(inputs()).size(0));
  expect_same_gradients(model, reference, 1e-5);

  torch::optim::SGD twice(model->parameters(), 0.1);
  EXPECT_TRUE(throws([&] { TorchOptimizer(model, twice); }, {"tied parameter twice"}));
}

TEST(RanksDataParallel, TrainsTorchScript) {
  const auto make = [] {
    torch::jit::Module script("Script");
    script.register_parameter("weight", seeded({Net::kInputs, 2}, 1).requires_grad_(), false);
    script.register_attribute("training", c10::BoolType::get(), true);
    script.define("def forward(self, x):\n  return torch.tanh(x @ self.weight)\n");
    return script;
  };
  torch::jit::Module reference = make();
  torch::optim::SGD reference_optimizer({reference.attr("weight").toTensor()}, 0.5);
  const Batch batch{inputs(), seeded({11, 2}, 2)};
  at::mse_loss(reference.forward({batch.inputs}).toTensor(), batch.targets).backward();
  reference_optimizer.step();

  const DataParallel model(world(), make());
  torch::optim::SGD optimizer(model.parameters(), 0.5);
  const std::vector<Batch> data{{own_rows(batch.inputs), own_rows(batch.targets)}};
  supervised_trainer(model, optimizer, mean_squared_error).run(data);
  expect_same_weights(model, reference, 1e-6);
  EXPECT_TRUE(close(supervised_evaluator(model).run(data).output->predictions,
                    reference.forward({data[0].inputs}).toTensor(), 1e-5));
  EXPECT_TRUE(model->is_training());
}

TEST(RanksDataParallel, TrainsAGanWithTwoKindsOfOptimizer) {
  const auto make_critic = [] { return module_of({{"w", seeded({Net::kOutputs, 5}, 7)}, {"v", seeded({5}, 8)}}); };
  const auto judge = [](const torch::nn::Module& critic, const at::Tensor& samples, double sign) {
    return at::softplus(samples.matmul(critic.parameters()[0]).tanh().matmul(critic.parameters()[1]) * sign).mean();
  };
  const Net plain_generator;
  const auto plain_critic = make_critic();
  torch::optim::Adam plain_generator_optimizer(plain_generator.parameters(), 0.01);
  torch::optim::SGD plain_critic_optimizer(plain_critic->parameters(), 0.3);
  DataParallel generator(world(), Net(), kSmallBuckets);
  DataParallel critic(world(), make_critic());
  AdamW generator_optimizer(generator, {.lr = 0.01, .weight_decay = 0});
  torch::optim::SGD critic_optimizer(critic.parameters(), 0.3);

  for (uint64_t step = 0; step < 5; ++step) {
    const at::Tensor noise = seeded({8, Net::kInputs}, step);
    const at::Tensor real = seeded({8, Net::kOutputs}, 100 + step);
    const at::Tensor plain_fake = plain_generator.forward(noise);
    plain_critic_optimizer.zero_grad();
    ((judge(*plain_critic, real, -1) + judge(*plain_critic, plain_fake.detach(), 1)) / 2).backward();
    plain_critic_optimizer.step();
    plain_generator_optimizer.zero_grad();
    judge(*plain_critic, plain_fake, -1).backward();
    plain_generator_optimizer.step();

    const int64_t rows = own_rows(noise).size(0);
    const at::Tensor fake = generator(own_rows(noise));
    critic_optimizer.zero_grad();
    critic.accumulate(judge(critic.module(), own_rows(real), -1), rows);
    critic.backward(judge(critic.module(), fake, 1), rows);
    critic_optimizer.step();
    generator.backward(judge(critic.module(), fake, -1), rows);
    generator_optimizer.step();
  }
  expect_same_weights(critic, plain_critic, 1e-5);
  expect_same_weights(generator, plain_generator, 1e-4);
  expect_ranks_agree(generator);
}

TEST(RanksDataParallel, OneLossCanTrainSeveralModels) {
  const auto make_decoder = [] { return module_of({{"w", seeded({Net::kOutputs}, 7)}}); };
  const Net plain_encoder;
  const auto plain_decoder = make_decoder();
  mean_square(plain_encoder.forward(inputs()) * plain_decoder->parameters()[0]).backward();

  DataParallel encoder(world(), Net(), kSmallBuckets);
  DataParallel decoder(world(), make_decoder());
  const at::Tensor rows = own_rows(inputs());
  decoder.backward(mean_square(encoder(rows) * decoder.parameters()[0]), rows.size(0), {.together_with = {encoder}});
  expect_same_gradients(encoder, plain_encoder);
  expect_same_gradients(decoder, plain_decoder);
}

TEST(RanksDataParallel, AnEditOnOneRankNeverShowsOnAnother) {
  const DataParallel model(world(), Net());
  model->first.detach().fill_(world().rank());
  world().barrier();
  EXPECT_TRUE(close(model->first, at::full_like(model->first, world().rank())));
}

TEST(RanksDataParallel, RefusesWhatWouldGoWrongSilently) {
  const auto misuse = [](const std::function<void(DataParallel<Net>&)>& action) {
    return [action] {
      DataParallel model(world(), Net());
      action(model);
      backward_on_own_rows(model);
    };
  };
  EXPECT_TRUE(
      throws(misuse([](auto& model) { model->to(at::kDouble), model->to(at::kFloat); }), {"'first' was moved"}));
  EXPECT_TRUE(
      throws(misuse([](auto& model) { model->bias.set_data(model->bias.detach().clone()); }), {"'bias' was moved"}));
  EXPECT_TRUE(throws(misuse([](auto& model) { model->register_parameter("late", at::zeros({1})); }), {"now has 7"}));
  EXPECT_TRUE(throws(misuse([](auto& model) { mean_square(model(inputs())).backward(); }), {"a plain backward()"}));
  EXPECT_TRUE(throws(misuse([](auto& model) { backward_on_own_rows(model); }),
                     {"Call zero_grad() between steps", "accumulate()"}));
  EXPECT_TRUE(throws(misuse([](auto& model) { model.backward(model(inputs()), 11); }), {"float32[11, 3]"}));
  EXPECT_TRUE(throws(misuse([](auto& model) { model.backward(mean_square(model(inputs())), -1); }), {"cannot be -1"}));
  EXPECT_TRUE(
      throws(misuse([](auto& model) { model.backward(mean_square(model(inputs())).detach(), 1); }), {"on no rank"}));
  EXPECT_TRUE(throws(misuse([](auto& model) { DataParallel(world(), model.module()); }), {"'first' already belongs"}));

  Net frozen;
  frozen.bias.requires_grad_(false);
  DataParallel thawed(world(), frozen);
  thawed->bias.requires_grad_(true);
  EXPECT_TRUE(throws([&] { backward_on_own_rows(thawed); }, {"'bias' was frozen"}));

  const at::Tensor memory = at::zeros({4});
  EXPECT_TRUE(throws([&] { DataParallel(world(), module_of({{"a", memory.detach()}, {"b", memory.detach()}})); },
                     {"'a' and 'b'", "share memory"}));
}

TEST(RanksDataParallel, RefusesSparseGradientsByName) {
  DataParallel model(world(), module_of({{"table", seeded({5, 2}, 1)}}));
  const at::Tensor loss = at::embedding(model.parameters()[0], at::arange(2), -1, false, /*sparse=*/true).sum();
  EXPECT_TRUE(throws([&] { model.backward(loss, 2); }, {"'table' got a sparse gradient"}));
}

TEST(RanksDataParallel, ItsStateHoldsFrozenFlagsModesAndExpandedBuffers) {
  const auto make = [](int seed) {
    auto module = module_of({{"early", seeded({2}, seed)}, {"late", seeded({2}, seed + 1)}});
    module->register_buffer("positions", seeded({1, 4}, seed).expand({2, 4}));
    module->register_module("child", module_of({}));
    return module;
  };
  const DataParallel saved(world(), make(1));
  saved.parameters()[0].requires_grad_(false);
  saved->children()[0]->eval();
  DataParallel loaded(world(), make(5));
  loaded.parameters()[1].requires_grad_(false);
  loaded.load_state_dict(saved.state_dict());
  expect_same_weights(loaded, saved, 0);
  EXPECT_TRUE(!loaded.parameters()[0].requires_grad() && loaded.parameters()[1].requires_grad());
  EXPECT_TRUE(loaded->is_training() && !loaded->children()[0]->is_training());
}

TEST(RanksDataParallel, NestedBackwardPassesAreRightOrRefused) {
  for (const bool overlap : {false, true}) {
    DataParallel model(world(), module_of({{"early", at::ones({1})}, {"late", at::ones({1})}}),
                       {.bucket_bytes = 1, .overlap = overlap});
    const at::Tensor late = model.parameters()[1];
    const at::Tensor hidden = model.parameters()[0] * 1;
    const at::Tensor nested = (late * 5).sum();
    hidden.register_hook([&](const at::Tensor& /*gradient*/) { nested.backward(); });
    const auto backward = [&] { model.backward((hidden * late).sum(), 1); };
    if (overlap) {
      EXPECT_TRUE(throws(backward, {"'late' got a second gradient", "overlap"}));
    } else {
      backward();
      EXPECT_NEAR(late.grad().item<double>(), 6, 1e-6);
    }
  }
}

TEST(LoneRank, LetsGoOfLargeGradientsBetweenStepsAndLeavesHeldOnesAsTheyWere) {
  constexpr int64_t kLength = 3'000'000;
  const at::Tensor used = seeded({kLength}, 1);
  const at::Tensor unused = seeded({kLength}, 2);
  DataParallel model(World::alone(), module_of({{"used", used}, {"unused", unused}}));
  SGD optimizer(model, {.lr = 1});
  const auto has_memory = [&] { return !model.detail_step()->memory().slots[0].gradient.is_meta(); };
  at::Tensor held;
  for (const double slope : {1, 2, 3}) {
    model.accumulate(used.sum().mul(slope), 1);
    model.backward(used.sum().mul(3 * slope), 1);
    EXPECT_NEAR(model.clip_grad_norm(1e9).item<double>(), 2 * slope * std::sqrt(kLength), 1e-2);
    if (slope == 2) {
      model.finish_gradients();
      held = used.grad().detach();
    }
    optimizer.step();
    EXPECT_TRUE(has_memory());
    {
      const c10::InferenceMode as_in_a_validation(slope == 1);
      slope == 1 ? optimizer.zero_grad() : model.zero_grad();
    }
    EXPECT_FALSE(has_memory());
    model.clip_grad_norm(1);
    optimizer.step();
    EXPECT_TRUE(slope < 2 || held.eq(4).all().item<bool>());
  }
  EXPECT_TRUE(close(used.detach(), seeded({kLength}, 1).sub(12), 1e-5));
  EXPECT_TRUE(close(unused.detach(), seeded({kLength}, 2)));
}

}  // namespace
}  // namespace lockstep::testing
