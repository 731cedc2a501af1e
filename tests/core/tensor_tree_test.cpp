#include <lockstep/core/tensor_tree.h>

#include <ATen/ops/ones.h>

#include "support/testing.h"

namespace lockstep::testing {
namespace {

std::vector<std::string> paths_of(const TensorTree& tree) {
  std::vector<std::string> paths;
  for (const auto& [path, tensor] : tree.leaves()) paths.push_back(path);
  return paths;
}

TEST(TensorTrees, KeepOrderNamesAndNesting) {
  const at::Tensor a = at::ones({2});
  const at::Tensor b = at::ones({3});
  const TensorTree tree{a, {"z", {{"y", b}, {"x.1", {a, b}}}}, {"none", {}}, {"count", 4}};
  EXPECT_EQ(paths_of(tree), (std::vector<std::string>{"0", "z.y", "z.x.1.0", "z.x.1.1", "count"}));
  EXPECT_EQ(tree.size(), 4U);
  EXPECT_TRUE(tree[1]["x.1"][1].tensor().is_same(b));
  EXPECT_TRUE(tree["none"].empty());
  EXPECT_EQ(tree["count"].tensor().item<int64_t>(), 4);
  EXPECT_EQ(tree.sample_count(), 2);
  EXPECT_EQ(paths_of(std::tuple(a, std::pair(a, b))), (std::vector<std::string>{"0", "1.0", "1.1"}));
}

TEST(TensorTrees, OneTensorIsUsableAsSuch) {
  const at::Tensor a = at::ones({2});
  at::Tensor found = TensorTree{{"logits", a}};
  EXPECT_TRUE(found.is_same(a));
  found = TensorTree(a)[0];
  EXPECT_TRUE(found.is_same(a));

  const TensorTree two{{"loss", a}, {"logits", a}};
  EXPECT_TRUE(throws([&] { found = two; }, {"there are 2: 'loss', 'logits'"}));
  EXPECT_TRUE(throws([&] { found = two["logit"]; }, {"no 'logit' in [loss, logits]"}));
  EXPECT_TRUE(throws([&] { found = two[2]; }, {"position 2"}));
  EXPECT_TRUE(throws([&] { found = TensorTree(); }, {"there is none"}));
  EXPECT_TRUE(throws([&] { found = TensorTree{{"a", a}, {"a", a}}; }, {"'a' twice"}));
}

}  // namespace
}  // namespace lockstep::testing
