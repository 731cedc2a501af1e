#include <cmath>

#include <ATen/ops/arange.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/embedding.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/linspace.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <ATen/ops/tensor.h>
#include <torch/csrc/autograd/autograd.h>

#include <lockstep/engine/loss.h>
#include <lockstep/kernels/attention.h>

#include "kernels/checks.h"

namespace lockstep::testing {
namespace {

at::Tensor tanh_gelu(const Tensors& in) {
  return at::gelu(in[0], "tanh");
}

TEST(OperatorsGelu, MatchesLibTorchOverTheWholeRange) {
  EXPECT_EQ(expect_as_in_float64(tanh_gelu, {at::linspace(-12, 12, 100003)}, 2e-6), 2);
  for (int64_t length = 0; length < 20; ++length) expect_as_in_float64(tanh_gelu, {seeded({length}, 1)}, 1e-6);
  expect_as_in_float64(tanh_gelu, {seeded({30, 21}, 2).t()}, 1e-6);
  expect_as_in_float64(tanh_gelu, {seeded({30, 21}, 2).narrow(1, 2, 9)}, 1e-6);
  expect_as_in_float64(tanh_gelu, {at::tensor({-1e15F, -1e4F, -90.0F, 0.0F, 1e-30F, 90.0F, 1e4F, 1e15F, NAN})}, 1e-6);
  EXPECT_EQ(expect_as_in_float64([](const Tensors& in) { return at::gelu(in[0]); }, {seeded({99}, 3)}, 1e-6), 0);
}

TEST(OperatorsAttention, MatchesLibTorchForAnyShape) {
  std::mt19937 random(4);
  for (int round = 0; round < 80; ++round) {
    const int64_t width = any_of(random, {1, 7, 16, 32, 40});
    const int64_t queries = any_of(random, {1, 5, 48, 49, 64, 131});
    const int64_t keys = round % 2 == 0 ? queries : any_of(random, {1, 9, 64, 300});
    const int64_t group = any_of(random, {1, 1, 3, 5});
    const auto heads = [&](int64_t positions, uint64_t seed) {
      const at::Tensor values = seeded({2, positions, seed == 1 ? 3 * group : 3, width}, seed).mul(2).transpose(1, 2);
      return round % 3 == 0 ? values.contiguous() : values;
    };
    const auto attend = [&](const Tensors& in) {
      return at::scaled_dot_product_attention(in[0], in[1], in[2], {}, 0, round % 4 < 2,
                                              round % 5 == 0 ? std::optional(0.3) : std::nullopt, group > 1);
    };
    SCOPED_TRACE(round);
    const int64_t calls = expect_as_in_float64(attend, {heads(queries, 1), heads(keys, 2), heads(keys, 3)}, 2e-4);
    if (width > 1) {
      EXPECT_EQ(calls, 2);
    }
  }
}

TEST(OperatorsAttention, TakesThousandsOfKeys) {
  const auto attend = [](const Tensors& in) { return at::scaled_dot_product_attention(in[0], in[1], in[2]); };
  const Tensors inputs{seeded({1, 4, 70, 8}, 1), seeded({1, 4, 2100, 8}, 2), seeded({1, 4, 2100, 8}, 3)};
  EXPECT_EQ(expect_as_in_float64(attend, inputs, 1e-5), 2);
}

TEST(OperatorsAttention, SeesOnlyTheKeysWithinEachSpan) {
  if (detail::attend_within_spans == nullptr) GTEST_SKIP() << "attention is LibTorch's";
  std::mt19937 random(5);
  for (int round = 0; round < 24; ++round) {
    const int64_t tokens = any_of(random, {2, 17, 64, 150});
    const int64_t width = any_of(random, {7, 16, 64});
    const int64_t group = any_of(random, {1, 3});
    // Packed samples, with a window or not, and then runs in no order.
    const at::Tensor spans = at::empty({round % 2 + 1, tokens, 2}, at::kLong);
    auto each = spans.accessor<int64_t, 3>();
    const auto below = [&](int64_t end) { return static_cast<int64_t>(random() % end); };
    for (int64_t row = 0; row < spans.size(0); ++row) {
      for (int64_t token = 0, start = 0; token < tokens; ++token) {
        if (below(30) == 0) start = token;
        const int64_t first = round % 3 == 2 ? below(tokens) : std::max(start, round % 3 == 1 ? token - 9 : 0);
        each[row][token][0] = first;
        each[row][token][1] = 1 + (round % 3 == 2 ? first + below(tokens - first) : token);
      }
    }
    const at::Tensor keys = at::arange(tokens);
    const at::Tensor mask = keys.ge(spans.narrow(2, 0, 1)).logical_and(keys.lt(spans.narrow(2, 1, 1))).unsqueeze(1);
    const auto attend = [&](const Tensors& in) {
      return in[0].scalar_type() == at::kFloat
                 ? detail::attend_within_spans(in[0], in[1], in[2], spans, {})
                 : at::scaled_dot_product_attention(in[0], in[1], in[2], mask, 0, false, {}, true);
    };
    const auto heads = [&](int64_t count, uint64_t seed) {
      return seeded({2, tokens, count, width}, seed).mul(2).transpose(1, 2);
    };
    const Tensors inputs{heads(2 * group, 1), heads(2, 2), heads(2, 3)};
    SCOPED_TRACE(round);
    EXPECT_EQ(expect_as_in_float64(attend, inputs, 1e-4), 2);

    const at::Tensor before = attend(inputs);
    for (const at::Tensor& of_keys : {inputs[1], inputs[2]}) of_keys.select(2, tokens / 2).add_(3);
    const at::Tensor is_changed = attend(inputs).ne(before).any(3).any(1);
    EXPECT_FALSE(is_changed.logical_and(mask.select(3, tokens / 2).squeeze(1).logical_not()).any().item<bool>());
  }
}

TEST(OperatorsAttention, KeepsMasksLargeScoresAndNan) {
  const Tensors inputs{seeded({2, 2, 20, 8}, 1), seeded({2, 2, 20, 8}, 2), seeded({2, 2, 20, 8}, 3)};
  const auto masked = [](const Tensors& in) {
    return at::scaled_dot_product_attention(in[0], in[1], in[2], seeded({20, 20}, 4).gt(-0.5));
  };
  EXPECT_EQ(expect_as_in_float64(masked, inputs, 1e-5), 0);
  const auto sharp = [](const Tensors& in) {
    return at::scaled_dot_product_attention(in[0], in[1], in[2], {}, 0, true, 200);
  };
  expect_as_in_float64(sharp, inputs, 2e-2);
  inputs[0][0][1][4][0] = NAN;
  const at::Tensor spoilt = sharp(inputs).isnan();
  EXPECT_TRUE(spoilt[0][1][4].all().item<bool>());
  EXPECT_EQ(spoilt.sum().item<int>(), 8);
}

TEST(OperatorsAttention, IsAsExactWhateverTheStridesOfItsGradient) {
  for (const double size : {1e4, 1e9}) {
    const auto value_gradient = [&](at::ScalarType type) {
      const at::Tensor value = seeded({2, 2, 20, 8}, 3, type).requires_grad_();
      const auto rounded = [&](uint64_t seed) { return seeded({2, 2, 20, 8}, seed).to(type); };
      at::scaled_dot_product_attention(rounded(1).mul(size), rounded(2), value).sum().backward();
      return value.grad();
    };
    EXPECT_TRUE(close(wide(value_gradient(at::kFloat)), value_gradient(at::kDouble), 1e-5)) << size;
  }
}

TEST(OperatorsEmbedding, MatchesLibTorchWithRepeatsAndPadding) {
  const at::Tensor indices = at::tensor({0L, 7L, 7L, 65999L, 12L, 7L}).view({2, 3}).t();
  const auto look_up = [&](const Tensors& in) { return at::embedding(in[0], indices, 12); };
  EXPECT_EQ(expect_as_in_float64(look_up, {seeded({1, 129}, 1).repeat({66000, 1})}, 1e-6), 1);
}

TEST(OperatorsCrossEntropy, MatchesLibTorch) {
  for (const int64_t classes : {128, 131, 50257}) {
    for (const double spread : {1, 100}) {
      const at::Tensor logits = seeded({classes > 1000 ? 7 : 300, classes}, 1).mul(spread).sub(100);
      const at::Tensor targets = seeded({logits.size(0), 2}, 2).abs().mul(classes - 1).to(at::kLong).select(1, 1);
      logits[0][(targets[0].item<int64_t>() + 1) % classes] = -INFINITY;
      targets[3] = kIgnoredTarget;
      const auto loss = [&](const Tensors& in) { return cross_entropy(in[0], targets).mean.div(spread); };
      EXPECT_EQ(expect_as_in_float64(loss, {logits}, 2e-6), 1);
    }
  }
}

TEST(OperatorsCrossEntropy, KeepsSecondDerivativesEmptyMeansAndErrors) {
  const at::Tensor logits = seeded({3, 200}, 1);
  const auto slope = [](const Tensors& in) {
    in[0].register_hook([](const at::Tensor& gradient) { return gradient.mul(2); });
    return torch::autograd::grad({cross_entropy(in[0], at::tensor({0L, 199L, 5L})).mean}, in, {}, true, true)[0];
  };
  expect_as_in_float64(slope, {logits}, 1e-7);
  const auto ignoring = [](const Tensors& in) { return cross_entropy(in[0], at::tensor({-100L, -100L, -100L})).mean; };
  expect_as_in_float64(ignoring, {logits}, 0);
  EXPECT_TRUE(throws([&] { cross_entropy(logits, at::tensor({0L, 200L, 5L})); }, {"200 is out of bounds"}));
  logits[1][7] = NAN;
  EXPECT_TRUE(cross_entropy(logits, at::tensor({0L, 199L, 5L})).mean.isnan().item<bool>());
}

}  // namespace
}  // namespace lockstep::testing
