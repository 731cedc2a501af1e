// One model, as each release of PyTorch has exported it. tests/models/make_fixture.py wrote the files.

#include <cstdlib>

#include <lockstep/distributed/optim/sgd.h>
#include <lockstep/engine/predict.h>
#include <lockstep/engine/supervised.h>
#include <lockstep/handlers/control/weight_average.h>

#include "support/models.h"

namespace lockstep::testing {
namespace {

std::filesystem::path exported_fixture(const std::string& name) {
  const char* packed = std::getenv("LOCKSTEP_FIXTURES");
  return std::filesystem::path(packed != nullptr ? packed : LOCKSTEP_FIXTURES) / "exported" / name;
}

TensorMap fixture_tensors(const std::string& name) {
  return load_safetensors(exported_fixture(name + ".safetensors")).tensors;
}

ExportedModel captioner(const std::string& release = "2.14") {
  return ExportedModel(exported_fixture(release + ".pt2"), {.batch_norm = BatchNormMode::Synchronized});
}

constexpr double kExportedTolerance = 1e-5;

void expect_trained_as_in_python(const TensorMap& weights, const std::string& prefix = "") {
  const TensorMap expected = fixture_tensors("trained");
  EXPECT_EQ(weights.size(), expected.size());
  for (const auto& [name, tensor] : expected)
    EXPECT_TRUE(close(weights.at(prefix + name), tensor, kExportedTolerance)) << name;
}

DataLoader<Batch> caption_batches() {
  return {world(), TensorDataset(fixture_tensors("data")), {.global_batch_size = 5}};
}

TEST(RanksExportedModel, FromEachReleaseTrainsAndPredictsAsInPython) {
  for (const char* release : {"2.11", "2.12", "2.13", "2.14"}) {
    const DataParallel model(world(), captioner(release), {.bucket_bytes = 128, .channels_last = true});
    SGD optimizer(model, {.lr = 0.2, .momentum = 0.9});
    supervised_trainer(model, optimizer).run(caption_batches());
    expect_trained_as_in_python(weights_of(model));
    EXPECT_TRUE(close(predict(model, caption_batches())["logits"], fixture_tensors("evaluated").at("logits"),
                      10 * kExportedTolerance));
  }
}

TEST(RanksExportedModel, IsShardedAsItLoadsAndTrainsAsInPython) {
  const DataParallel model(world(), [] { return captioner(); },
                           {.bucket_bytes = 128, .channels_last = true, .sharding = Sharding::Parameters});
  SGD optimizer(model, {.lr = 0.2, .momentum = 0.9});
  supervised_trainer(model, optimizer).run(caption_batches());
  expect_trained_as_in_python(weights_of(model));
  EXPECT_TRUE(close(predict(model, caption_batches())["logits"], fixture_tensors("evaluated").at("logits"),
                    10 * kExportedTolerance));
}

TEST(RanksExportedModel, TakesTensorsByPositionOrByName) {
  DataParallel model(world(), captioner());
  load_weights(model, exported_fixture("trained.safetensors"));
  model.eval();
  TensorMap data = fixture_tensors("data");
  for (auto& [name, tensor] : data) tensor = on_device(tensor);
  const at::Tensor images = data.at("images");
  const at::Tensor tokens = data.at("tokens");
  const at::Tensor labels = data.at("labels");
  for (const TensorTree& output : {model(images, tokens, labels), model(data), model({images, tokens, labels}),
                                   model({{"labels", labels}, {"tokens", tokens}, {"images", images}}),
                                   model({images, {"labels", labels}, tokens})}) {
    EXPECT_TRUE(close(output[0].tensor().detach(), fixture_tensors("evaluated").at("loss"), kExportedTolerance));
    EXPECT_TRUE(output[1].tensor().is_same(output["logits"]));
  }
  EXPECT_TRUE(throws([&] { model(images, tokens); }, {"2.14.pt2", "[images, tokens, labels]", "'labels' is missing"}));
  EXPECT_TRUE(throws([&] { model(images, tokens, labels, labels); }, {"too many"}));
  EXPECT_EQ(model->inputs().front().sizes, (std::vector<int64_t>{-1, 2, 4, 4}));
  EXPECT_EQ(model->outputs().back().example_sizes, (std::vector<int64_t>{12, 3, 7}));
  EXPECT_EQ(model->parameters().size() + 1, model->named_parameters().size());
}

struct WithBackbone : torch::nn::Module {
  WithBackbone() { register_module("backbone", backbone.torch_module()); }
  ExportedModel backbone = captioner();
};

TEST(RanksExportedModel, IsPartOfALargerModule) {
  const DataParallel model(world(), std::make_shared<WithBackbone>());
  SGD optimizer(model, {.lr = 0.2, .momentum = 0.9});
  supervised_trainer(model, optimizer, [&](const Batch& batch) {
    const at::Tensor logits = model->backbone(batch.fields["images"], batch.fields["tokens"], batch.targets)["logits"];
    return cross_entropy(logits.flatten(0, 1), batch.targets.flatten());
  }).run(caption_batches());
  expect_trained_as_in_python(weights_of(model), "backbone.");

  EXPECT_TRUE(throws([&] { model->to(at::kDouble); }, {"cannot be converted to float64"}));
  model->backbone.torch_module()->children().front()->eval();
  EXPECT_TRUE(throws([&] { model->backbone(fixture_tensors("data")); }, {"one mode for all its parts"}));
}

TEST(RanksExportedModel, GoesWithGroupsFreezingAndAveraging) {
  const ExportedModel network = captioner();
  weights_of(network).at("norm.bias").requires_grad_(false);
  const DataParallel model(world(), network);
  const TensorMap weights = weights_of(model);
  SGD optimizer(model, {{{weights.at("convolution.weight")}, {.lr = 0}},
                        {{weights.at("words.weight"), weights.at("norm.weight")}, {.lr = 0.2}}});
  auto trainer = supervised_trainer(model, optimizer);
  WeightAverage& average = trainer.attach(WeightAverage(model, {.decay = 0.5}));
  const TensorMap before = weights_of(captioner());
  at::Tensor expected = before.at("head.weight").detach();
  trainer.on(kOptimizerStepped, [&] { expected = expected.lerp(weights.at("head.weight").detach().cpu(), 0.5); });
  trainer.run(caption_batches());

  for (const char* name : {"norm.bias", "convolution.weight"}) EXPECT_TRUE(close(weights.at(name), before.at(name)));
  EXPECT_FALSE(close(weights.at("head.weight"), expected, 1e-3));
  const auto swap = average.swap_in();
  EXPECT_TRUE(close(weights.at("head.weight"), expected, 1e-6));
}

}  // namespace
}  // namespace lockstep::testing
