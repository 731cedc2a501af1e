#include <lockstep/formats/weights.h>

#include <lockstep/core/file.h>

#include "support/models.h"

namespace lockstep::testing {
namespace {

using Names = std::vector<std::string>;

struct Loading : ::testing::Test {
  TemporaryFolder folder;
  std::shared_ptr<torch::nn::Module> module = module_of({{"body", at::zeros({2})}, {"head", at::zeros({3})}});

  LoadReport load(const TensorMap& tensors, const LoadOptions& options) const {
    save_safetensors(folder / "weights", {.tensors = tensors});
    return load_weights(module, folder / "weights", options);
  }

  [[nodiscard]] at::Tensor weight(const std::string& name) const { return weights_of(module).at(name); }
};

TEST_F(Loading, AnIndexOfShardsMustNameItsOwnFilesAndTheirTensors) {
  save_safetensors(folder / "a", {.tensors = {{"body", at::ones({2})}, {"head", at::zeros({3})}}});
  save_safetensors(folder / "b", {.tensors = {{"head", at::ones({3})}}});
  const auto load_with = [&](const std::string& index) {
    write_file(folder / "model.safetensors.index.json", index);
    load_weights(module, folder.path());
  };
  EXPECT_TRUE(throws([&] { load_weights(module, folder.path()); }, {"holds neither model.safetensors"}));
  EXPECT_TRUE(
      throws([&] { load_with(R"({"weight_map": {"body": "b", "head": "b"}})"); }, {"'body' in 'b', which lacks"}));
  EXPECT_TRUE(throws([&] { load_with(R"({"weight_map": {"body": "../a"}})"); }, {"outside its folder"}));
  EXPECT_TRUE(throws([&] { load_with(R"({"weight_map": {"body": "c"}})"); }, {"/c'"}));
  EXPECT_TRUE(throws([&] { load_with(R"({"weight_map": [1]})"); }, {"index.json", "no 'weight_map'"}));
  EXPECT_TRUE(close(weight("body"), at::zeros({2})));
  load_with("\xEF\xBB\xBF{\"weight_map\":\r\n{\"body\": \"a\", \"head\": \"b\"}}");
  EXPECT_TRUE(close(weight("body"), at::ones({2})));
  EXPECT_TRUE(close(weight("head"), at::ones({3})));
}

TEST_F(Loading, APartialLoadReportsWhatAStrictOneRefuses) {
  const TensorMap saved{{"body", at::ones({2})}, {"extra", at::ones({1})}};
  EXPECT_TRUE(throws([&] { load(saved, {}); }, {"'head' is missing", "'extra' is unexpected"}));
  EXPECT_TRUE(close(weight("body"), at::zeros({2})));
  const LoadReport report = load(saved, {.strict = false});
  EXPECT_EQ(report.missing, Names{"head"});
  EXPECT_EQ(report.unexpected, Names{"extra"});
  EXPECT_TRUE(close(weight("body"), at::ones({2})));
  EXPECT_TRUE(
      throws([&] { load({{"head", at::ones({4})}}, {.strict = false}); }, {"float32[4], but should be float32[3]"}));
}

TEST_F(Loading, RenamesAndLeavesOut) {
  const auto without_prefix = [](const std::string& name) -> std::optional<std::string> {
    return name == "mask" ? std::nullopt : std::optional(name.substr(name.find('.') + 1));
  };
  const LoadReport report =
      load({{"a.body", at::ones({2})}, {"b.head", at::ones({3})}, {"mask", at::ones({1})}}, {.rename = without_prefix});
  EXPECT_TRUE(report.missing.empty() && report.unexpected.empty());
  EXPECT_TRUE(close(weight("head"), at::ones({3})));
  EXPECT_TRUE(throws([&] { load({{"a.body", at::ones({2})}, {"b.body", at::ones({2})}}, {.rename = without_prefix}); },
                     {"both 'a.body' and 'b.body'", "renamed to 'body'"}));
}

TEST_F(Loading, ConvertsFloatingPointThatFits) {
  TensorMap saved{{"body", at::full({2}, 0.5, at::kBFloat16)}, {"head", at::full({3}, INFINITY, at::kDouble)}};
  EXPECT_TRUE(throws([&] { load(saved, {}); }, {"bfloat16[2], but should be float32[2]"}));
  EXPECT_EQ(load(saved, {.convert_types = true}).converted, (Names{"body", "head"}));
  EXPECT_TRUE(close(weight("body"), at::full({2}, 0.5)));
  saved["head"] = at::full({3}, 1e300, at::kDouble);
  EXPECT_TRUE(throws([&] { load(saved, {.convert_types = true}); }, {"'head'", "too large for the model's float32"}));
  saved["head"] = at::ones({3}, at::kLong);
  EXPECT_TRUE(throws([&] { load(saved, {.convert_types = true}); }, {"int64[3], but should be float32[3]"}));
}

TEST_F(Loading, ATiedTensorNeedsOneNameAndCannotTakeTwoValues) {
  module->register_parameter("twin", weight("head"));
  TensorMap saved{{"body", at::ones({2})}, {"twin", at::ones({3})}};
  EXPECT_TRUE(load(saved, {}).missing.empty());
  saved["head"] = at::zeros({3});
  EXPECT_TRUE(throws([&] { load(saved, {}); }, {"'head' and 'twin' are one tied tensor"}));
}

TEST(Weights, LoadingListsEveryDifferenceAndChangesNothing) {
  const TensorMap model{
      {"same", at::zeros({2})}, {"shape", at::zeros({2, 3})}, {"type", at::zeros({1})}, {"absent", at::zeros({1})}};
  const TensorMap file{{"same", seeded({2}, 1)},
                       {"shape", at::zeros({3, 2})},
                       {"type", at::zeros({1}, at::kDouble)},
                       {"extra", at::zeros({1})}};
  EXPECT_TRUE(throws([&] { detail::copy_by_name(model, file, "file"); },
                     {"'absent' is missing", "'extra' is unexpected",
                      "'shape' is float32[3, 2], but should be float32[2, 3]", "'type' is float64[1]"}));
  EXPECT_TRUE(close(model.at("same"), at::zeros({2})));
}

}  // namespace
}  // namespace lockstep::testing
