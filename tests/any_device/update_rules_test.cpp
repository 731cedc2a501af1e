// Update rules and master weights, on whatever the rank computes on, against LibTorch or the formula on the CPU.

#include <torch/nn/utils/clip_grad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include <lockstep/distributed/optim/adam.h>
#include <lockstep/distributed/optim/lion.h>
#include <lockstep/distributed/optim/muon.h>
#include <lockstep/distributed/optim/sgd.h>
#include <lockstep/engine/grad_scaler.h>
#include <lockstep/formats/safetensors.h>

#include "rms_prop.h"
#include "support/models.h"

namespace lockstep::testing {
namespace {

at::Tensor rule_inputs(int step) {
  return seeded({12, Net::kInputs}, step);
}

/// Each step has two micro-batches and is clipped. A step that overflows and one without weight precede it, and must
/// leave no trace. Head B is used at every other step, and head C never.
void expect_trains_like(DataParallel<Net>& model, Optimizer& optimizer, const Net& reference,
                        const std::function<void()>& reference_step, double tolerance) {
  const GradScaler scaler(model, {.initial_scale = 1024});
  for (int step = 0; step < 6; ++step) {
    for (const at::Tensor& parameter : reference.parameters()) parameter.mutable_grad().reset();
    mean_square(reference.forward(rule_inputs(step), step % 2)).backward();
    torch::nn::utils::clip_grad_norm_(reference.parameters(), 0.3);
    reference_step();

    const at::Tensor rows = on_device(own_rows(rule_inputs(step)));
    const auto loss_of = [&](const at::Tensor& part) { return mean_square(model(part, step % 2)); };
    for (const double weight : {1, 0}) {
      model.backward(loss_of(rows) * INFINITY, rows.new_full({}, weight));
      optimizer.step();
    }
    model.accumulate(loss_of(rows.slice(0, 0, 1)), 1);
    model.backward(loss_of(rows.slice(0, 1)), rows.size(0) - 1);
    model.clip_grad_norm(0.3);
    optimizer.step();
  }
  EXPECT_EQ(scaler.skipped_steps(), 6);
  expect_same_weights(model, reference, tolerance);
  expect_ranks_agree(model);
}

template <class Rule, class Plain>
void expect_rule_is(const Rule& rule, const auto& plain_options) {
  const Net reference;
  Plain plain(reference.parameters(), plain_options);
  DataParallel model(world(), Net(), kSmallBuckets);
  ShardedOptimizer<Rule> optimizer(model, rule);
  expect_trains_like(model, optimizer, reference, [&] { plain.step(); }, 3e-5);
}

/// A rule that derives from one of Lockstep's gets its `update`, and not its kernels.
template <class Rule>
struct Derived : Rule {
  void update(const ParameterSlice& slice) const {
    ++calls;
    Rule::update(slice);
  }

  static inline int calls = 0;
};

template <class Rule>
struct Whole : Rule {
  static constexpr bool kNeedsWholeParameters = true;
};

template <class Rule, class Plain>
void expect_rule_is_in_every_form(const Rule& rule, const auto& plain_options) {
  expect_rule_is<Rule, Plain>(rule, plain_options);
  expect_rule_is<Whole<Rule>, Plain>({rule}, plain_options);
  Derived<Rule>::calls = 0;
  expect_rule_is<Derived<Rule>, Plain>({rule}, plain_options);
  EXPECT_GT(world().all_reduce(Derived<Rule>::calls), 0);
}

TEST(RanksRules, EachMatchesLibTorchInShardsAndWhole) {
  namespace optim = torch::optim;
  expect_rule_is_in_every_form<RmsProp, optim::RMSprop>({.lr = 0.002, .alpha = 0.9, .eps = 1e-4},
                                                        optim::RMSpropOptions(0.002).alpha(0.9).eps(1e-4));
  expect_rule_is_in_every_form<AdamOptions, optim::Adam>({.lr = 0.01, .eps = 1e-4, .weight_decay = 0.1},
                                                         optim::AdamOptions(0.01).eps(1e-4).weight_decay(0.1));
  expect_rule_is_in_every_form<AdamWOptions, optim::AdamW>({.lr = 0.01, .eps = 1e-4, .weight_decay = 0.1},
                                                           optim::AdamWOptions(0.01).eps(1e-4).weight_decay(0.1));
  expect_rule_is_in_every_form<SGDOptions, optim::SGD>(
      {.lr = 0.1, .momentum = 0.9, .dampening = 0.2, .weight_decay = 0.05},
      optim::SGDOptions(0.1).momentum(0.9).dampening(0.2).weight_decay(0.05));
}

TEST(RanksRules, LionFollowsItsPaper) {
  const Net reference;
  std::vector<at::Tensor> means;
  for (const at::Tensor& parameter : reference.parameters()) means.push_back(at::zeros_like(parameter));
  const auto paper_step = [&] {
    for (size_t i = 0; i < means.size(); ++i) {
      const at::Tensor gradient = reference.parameters()[i].grad();
      if (!gradient.defined()) continue;
      at::Tensor weights = reference.parameters()[i].detach();
      weights -= 0.003 * (at::sign(0.8 * means[i] + 0.2 * gradient) + 0.5 * weights);
      means[i] = 0.95 * means[i] + 0.05 * gradient;
    }
  };
  DataParallel model(world(), Net(), kSmallBuckets);
  Lion optimizer(model, {.lr = 0.003, .beta1 = 0.8, .beta2 = 0.95, .weight_decay = 0.5});
  expect_trains_like(model, optimizer, reference, paper_step, 1e-6);

  model.backward(model->bias.sum() * NAN, 1);
  optimizer.step();
  EXPECT_TRUE(model->bias.isnan().all().item<bool>());
}

/// What five Newton-Schulz steps do to each singular value.
at::Tensor muon_direction(const at::Tensor& gradient) {
  const at::Tensor matrix = gradient.flatten(1).to(at::kDouble);
  auto [left, values, right] = at::linalg_svd(matrix / matrix.norm(), /*full_matrices=*/false);
  for (int step = 0; step < 5; ++step) values = 3.4445 * values - 4.775 * values.pow(3) + 2.0315 * values.pow(5);
  return (left * values).mm(right).reshape_as(gradient).to(at::kFloat);
}

TEST(RanksRules, MuonTakesTheHiddenMatricesAndAdamWTheRest) {
  const Net reference;
  const std::vector<at::Tensor> hidden{reference.first, reference.second, reference.heads[1]};
  std::vector<at::Tensor> means(hidden.size(), at::zeros({}));
  torch::optim::AdamW plain({reference.bias, reference.heads[0]}, torch::optim::AdamWOptions(0.01).eps(1e-4));
  const auto paper_step = [&] {
    plain.step();
    for (size_t i = 0; i < hidden.size(); ++i) {
      if (!hidden[i].grad().defined()) continue;
      means[i] = 0.95 * means[i] + hidden[i].grad();
      const double tallness = static_cast<double>(hidden[i].size(0)) / static_cast<double>(hidden[i].size(1));
      hidden[i]
          .detach()
          .mul_(1 - 0.02 * 0.1)
          .sub_(muon_direction(hidden[i].grad() + 0.95 * means[i]), 0.02 * std::sqrt(std::max(1.0, tallness)));
    }
  };
  DataParallel model(world(), Net(), kSmallBuckets);
  Muon optimizer(model, {model->first, model->bias, model->second, model->heads[1]}, {.lr = 0.02},
                 {.lr = 0.01, .eps = 1e-4});
  expect_trains_like(model, optimizer, reference, paper_step, 3e-5);
}

/// As a checkpoint carries it: rank 0's, through bytes, to every rank.
StateDict state_on_all_ranks(const Optimizer& optimizer) {
  const StateDict state = optimizer.state_dict();
  return StateDict(detail::decode_safetensors(world().broadcast(detail::EncodedSafetensors(state.contents()).bytes())));
}

TEST(RanksRules, AWholeParameterHasItsShapeWhateverTheLayout) {
  const at::Tensor start = seeded({5, 4, 3, 2}, 1);
  const at::Tensor slope = seeded({5, 4, 3, 2}, 2);
  for (const bool channels_last : {false, true}) {
    DataParallel model(world(), module_of({{"kernel", start.clone()}, {"empty", at::zeros({0, 3})}}),
                       {.channels_last = channels_last});
    Muon optimizer(model, model.parameters(), {.lr = 1, .weight_decay = 0, .match_rms_adamw = true});
    model.backward(model.parameters()[0].mul(on_device(slope)).sum() + model.parameters()[1].sum(), 1);
    optimizer.step();
    EXPECT_TRUE(close(model.parameters()[0], start - 0.2 * std::sqrt(24) * muon_direction(slope), 1e-5));
    EXPECT_TRUE(close(state_on_all_ranks(optimizer).get<at::Tensor>("state.kernel.momentum_buffer"), slope / 20, 1e-6));
  }
}

/// Calls the slice's `action`, and has the state that `names` gives.
struct Probe {
  std::vector<std::string> names;
  std::function<void(const ParameterSlice&)> action;
  int64_t count = 0;

  std::vector<RuleOption> options() { return {{"count", &count}}; }
  [[nodiscard]] std::vector<std::string> state_names() const { return names; }
  void update(const ParameterSlice& slice) const { action(slice); }
};

TEST(RanksRules, ARuleWithoutStateStillCountsAndResumesItsSteps) {
  const Probe rule{.action = [](const ParameterSlice& slice) { slice.parameter.fill_(slice.step); }};
  DataParallel model(world(), module_of({{"w", at::zeros({300})}}));
  std::optional<StateDict> saved;
  for (int step = 1; step <= 3; ++step) {
    ShardedOptimizer<Probe> optimizer(model, rule);
    if (saved) optimizer.load_state_dict(*saved);
    model.backward(model.parameters()[0].sum(), 1);
    optimizer.step();
    EXPECT_TRUE(close(model.parameters()[0], at::full({300}, step, at::kFloat)));
    saved = state_on_all_ranks(optimizer);
  }
}

TEST(RanksRules, MistakesAreRefusedAndLeaveTheJobAlive) {
  DataParallel model(world(), module_of({{"w", at::zeros({3000})}}));
  EXPECT_TRUE(throws([&] { ShardedOptimizer<Probe>(model, Probe{{"step"}}); }, {"state named 'step'"}));
  EXPECT_TRUE(throws([&] { ShardedOptimizer<Probe>(model, Probe{{"a", "a"}}); }, {"state named 'a'"}));
  EXPECT_TRUE(throws([&] { ShardedOptimizer<RmsProp>(model, {.alpha = 1}); }, {"RmsProp's alpha", "below 1"}));
  EXPECT_TRUE(throws([&] { Muon(model, model.parameters()); }, {"no hidden matrix"}));

  ShardedOptimizer<Probe> optimizer(model, Probe{.action = [](const ParameterSlice& /*slice*/) { world().barrier(); }});
  EXPECT_TRUE(throws([&] { optimizer.set_option(0, "count", 0.5); }, {"'count' is a whole number"}));
  model.backward(model.parameters()[0].sum(), 1);
  EXPECT_TRUE(throws([&] { optimizer.step(); }, {"inside an update rule"}));
  optimizer.options().count = (int64_t{1} << 53) + 1;
  EXPECT_TRUE(throws([&] { optimizer.step(); }, {"'count' is 9007199254740993", "up to 2^53"}));
  if (world().size() == 1) return;
  optimizer.options().count = world().rank();
  EXPECT_TRUE(throws([&] { optimizer.step(); }, {"differ from those on rank 0"}));
}

/// Weights of 1 in 16 bits, with a gradient of 1, so that each step takes 1e-4 off. Rounding alone would undo that.
struct SmallSteps {
  DataParallel<std::shared_ptr<torch::nn::Module>> model;
  at::Tensor weights = model.parameters()[0];
  std::unique_ptr<Optimizer> optimizer;

  SmallSteps(std::string_view kind, at::ScalarType type)
      : model(world(), module_of({{"w", at::ones({3, 150}, type)}})) {
    if (kind == "adamw") optimizer = std::make_unique<AdamW>(model, AdamWOptions{.lr = 1e-4, .weight_decay = 0});
    if (kind == "sgd") optimizer = std::make_unique<SGD>(model, SGDOptions{.lr = 1e-4});
    if (kind == "lion") optimizer = std::make_unique<Lion>(model);
    if (kind == "whole") optimizer = std::make_unique<ShardedOptimizer<Whole<LionOptions>>>(model);
  }

  void take(int steps) {
    for (int step = 0; step < steps; ++step) {
      model.backward(weights.sum(), 1);
      optimizer->step();
    }
  }

  void expect_master(const at::Tensor& expected) const {
    const auto master = state_on_all_ranks(*optimizer).get<at::Tensor>("state.w.master");
    EXPECT_TRUE(close(master, expected, 1e-5));
    EXPECT_TRUE(close(weights, master.to(weights.scalar_type())));
  }
};

constexpr std::array kMasterKinds{"adamw", "sgd", "lion", "whole"};

TEST(RanksMasterWeights, SmallStepsAddUpAndEditsAreTakenIn) {
  for (const at::ScalarType type : {at::kBFloat16, at::kHalf}) {
    for (const char* kind : kMasterKinds) {
      SCOPED_TRACE(kind);
      SmallSteps run(kind, type);
      run.take(25);
      const at::Tensor expected = at::full({3, 150}, 0.9975F);
      run.expect_master(expected);
      EXPECT_TRUE(run.weights.lt(1).all().item<bool>());

      // A swap there and back, as for an evaluation of averaged weights, loses nothing.
      const at::Tensor own = run.weights.detach().clone();
      run.weights.detach().zero_().copy_(own);
      run.weights.detach()[1].clamp_max_(0.5);
      run.weights.data()[2].fill_(0);
      expected[1].fill_(0.5);
      expected[2].fill_(0);
      run.expect_master(expected);
      run.take(1);
      run.expect_master(expected - 1e-4);
    }
  }
}

TEST(RanksMasterWeights, TheyResumeToTheSameBitsOrStartFromTheWeights) {
  for (const char* kind : kMasterKinds) {
    SCOPED_TRACE(kind);
    SmallSteps whole(kind, at::kBFloat16);
    whole.take(10);
    const StateDict saved = state_on_all_ranks(*whole.optimizer);
    SmallSteps resumed(kind, at::kBFloat16);
    resumed.optimizer->load_state_dict(saved);
    resumed.model.load_state_dict(whole.model.state_dict());
    whole.take(3);
    resumed.take(3);
    EXPECT_TRUE(close(state_on_all_ranks(*resumed.optimizer).get<at::Tensor>("state.w.master"),
                      state_on_all_ranks(*whole.optimizer).get<at::Tensor>("state.w.master")));

    auto without_master = saved.contents();
    without_master.tensors.erase("state.w.master");
    resumed.optimizer->load_state_dict(StateDict(without_master));
    resumed.take(1);
    resumed.expect_master(at::full({3, 150}, 0.9999F));
  }
}

}  // namespace
}  // namespace lockstep::testing
