#include <cmath>

#include <ATen/ops/conv2d.h>
#include <ATen/ops/max_pool2d.h>
#include <ATen/ops/max_pool2d_with_indices.h>
#include <torch/csrc/autograd/autograd.h>

#include <lockstep/kernels/batch_norm_passes.h>

#include "kernels/checks.h"

namespace lockstep::testing {
namespace {

at::Tensor channels_last(at::IntArrayRef shape, uint64_t seed) {
  return seeded(shape, seed).clone(at::MemoryFormat::ChannelsLast);
}

TEST(OperatorsConvolution, MatchesLibTorchForAnyShapeAndSetting) {
  std::mt19937 random(2);
  int64_t calls = 0;
  for (int round = 0; round < 150; ++round) {
    const std::array size{any_of(random, {1, 2, 3, 3, 5}), any_of(random, {1, 3, 3, 4})};
    const std::array stride{any_of(random, {1, 1, 2}), any_of(random, {1, 1, 3})};
    const std::array padding{any_of(random, {0, 1, size[0] - 1}), any_of(random, {0, size[1] / 2})};
    const int64_t dilation = round % 13 == 0 ? 2 : 1;
    const int64_t groups = round % 11 == 0 ? 2 : 1;
    const int64_t channels = any_of(random, {1, 3, 8, 21, 40});
    const int64_t filters = any_of(random, {5, 16, 27, 42}) * groups;
    const at::Tensor images =
        seeded({any_of(random, {1, 4, 7}), channels * groups, any_of(random, {9, 14}), any_of(random, {9, 23})}, round);
    Tensors inputs{round % 3 == 0 ? images : images.clone(at::MemoryFormat::ChannelsLast),
                   channels_last({filters, channels, size[0], size[1]}, 1)};
    if (round % 5 == 1) inputs[1] = inputs[1].clone(at::MemoryFormat::Contiguous);
    if (round % 2 == 0) inputs.push_back(seeded({filters}, 2));
    SCOPED_TRACE(round);
    const auto convolve = [&](const Tensors& in) {
      return at::conv2d(in[0], in[1], in.size() > 2 ? in[2] : at::Tensor(), stride, padding, dilation, groups);
    };
    calls += expect_as_in_float64(convolve, inputs, 5e-4);
  }
  EXPECT_EQ(calls > 80, uses_own_products()) << calls;
}

TEST(OperatorsConvolution, IsRightForAStridedPointwiseKernelOverFewChannels) {
  for (const int64_t channels : {1, 4, 7, 12}) {
    SCOPED_TRACE(channels);
    expect_as_in_float64([](const Tensors& in) { return at::conv2d(in[0], in[1], {}, 2); },
                         {channels_last({5, channels, 32, 32}, 1), channels_last({8, channels, 1, 1}, 2)}, 5e-4);
  }
}

TEST(OperatorsConvolution, MatchesLibTorchWithWinogradsTiles) {
  if (!uses_own_products()) GTEST_SKIP() << "most of these are left to LibTorch";
  std::mt19937 random(5);
  for (int round = 0; round < 30; ++round) {
    const int64_t channels = any_of(random, {16, 24, 48, 112});
    const int64_t filters = any_of(random, {16, 40, 48});
    const std::array padding{any_of(random, {0, 1, 2}), any_of(random, {0, 1, 2})};
    const Tensors inputs{channels_last({13, channels, any_of(random, {11, 14}), any_of(random, {12, 13})}, round),
                         channels_last({filters, channels, 3, 3}, 1), seeded({filters}, 2)};
    const auto convolve = [&](const Tensors& in) { return at::conv2d(in[0], in[1], in[2], {1, 1}, padding); };
    SCOPED_TRACE(round);
    EXPECT_EQ(expect_as_in_float64(convolve, inputs, 2e-4), 2);
    // A frozen operand gets no gradient.
    const int trained = round % 2;
    const auto with_one_frozen = [&](const Tensors& in) {
      const at::Tensor frozen = inputs[1 - trained].to(in[0].dtype());
      return trained == 0 ? at::conv2d(in[0], frozen) : at::conv2d(frozen, in[0]);
    };
    if (round < 4) expect_as_in_float64(with_one_frozen, {inputs[trained]}, 2e-4);
  }
}

TEST(OperatorsConvolution, TakesTheTilesThatSaveMuchWhoeverComputesProducts) {
  const auto calls_for = [](int64_t images, int64_t side) {
    return expect_as_in_float64([](const Tensors& in) { return at::conv2d(in[0], in[1], {}, 1, 1); },
                                {channels_last({images, 32, side, side}, 1), channels_last({16, 32, 3, 3}, 2)}, 2e-4);
  };
  EXPECT_EQ(calls_for(24, 16), 2);
  EXPECT_EQ(calls_for(8, 8), uses_own_products() ? 2 : 0);
}

TEST(OperatorsConvolution, MatchesLibTorchWhereTilesOverhangSmallImages) {
  if (!uses_own_products()) GTEST_SKIP() << "most of these are left to LibTorch";
  for (const int64_t images : {20, 40, 160}) {
    for (const int64_t height : {1, 2, 4, 5, 7}) {
      SCOPED_TRACE(detail::concat(images, " images of height ", height));
      expect_as_in_float64(
          [](const Tensors& in) { return at::conv2d(in[0], in[1], in[2], 1, 1); },
          {channels_last({images, 32, height, 6}, 1), channels_last({16, 32, 3, 3}, 2), seeded({16}, 3)}, 2e-4);
    }
  }
}

TEST(OperatorsConvolution, KeepsTheLayoutSecondDerivativesAndErrors) {
  const at::Tensor images = seeded({4, 1, 6, 6}, 1);
  const at::Tensor weight = channels_last({16, 1, 3, 3}, 2);
  EXPECT_TRUE(at::conv2d(images, weight).is_contiguous(at::MemoryFormat::ChannelsLast));
  EXPECT_TRUE(at::conv2d(images, seeded({16, 1, 3, 3}, 2)).is_contiguous());
  const auto slope = [](const Tensors& in) {
    return torch::autograd::grad({at::conv2d(in[0], in[1]).sin().sum()}, {in[0]}, {}, true, true)[0];
  };
  expect_as_in_float64(slope, {images, weight}, 1e-3);
  EXPECT_TRUE(throws([&] { at::conv2d(channels_last({4, 2, 6, 6}, 1), weight); }, {"to have 1 channels"}));
  EXPECT_THROW(at::conv2d(images, weight, seeded({15}, 3)), c10::Error);
  EXPECT_THROW(at::conv2d(seeded({4, 1, 2, 2}, 1), weight), c10::Error);
}

TEST(OperatorsMaxPool, ChoosesAsLibTorchDoesAmongTiesNansAndInfinities) {
  std::mt19937 random(3);
  int64_t calls = 0;
  for (int round = 0; round < 150; ++round) {
    const std::array size{any_of(random, {1, 2, 3}), any_of(random, {2, 2, 5})};
    const std::array stride{any_of(random, {1, 2}), any_of(random, {1, 2, 3})};
    const std::array padding{any_of(random, {0, size[0] / 2}), any_of(random, {0, size[1] / 2})};
    const bool rounds_up = round % 9 == 0;
    const at::Tensor images =
        channels_last({any_of(random, {4, 5}), any_of(random, {3, 8, 11, 13, 32}), any_of(random, {5, 8}), 9}, round)
            .mul(3)
            .round();
    if (round % 3 == 1) images.masked_fill_(images.eq(3), NAN);
    if (round % 3 == 2) images.masked_fill_(images.lt(2), -INFINITY);
    SCOPED_TRACE(round);
    const auto pool = [&](const at::Tensor& in) {
      return at::max_pool2d_with_indices(in, size, stride, padding, 1, rounds_up);
    };
    EXPECT_TRUE(close(std::get<1>(pool(images)), std::get<1>(pool(wide(images)))));
    // Flattening hands back a gradient in another layout.
    const auto maxima = [&](const Tensors& in) {
      const at::Tensor pooled = std::get<0>(pool(in[0]));
      return (round % 2 == 0 ? pooled : pooled.flatten(1)).clamp(-9, 9);
    };
    calls += expect_as_in_float64(maxima, {images}, 1e-5);
  }
  EXPECT_GT(calls, 150);
  EXPECT_THROW(at::max_pool2d(channels_last({4, 8, 6, 6}, 1), 3, 1, 2), c10::Error);
}

TEST(OperatorsBatchNorm, PassesMatchFloat64ForAnyWidthAndGradientLayout) {
  for (const int64_t channels : {1, 3, 8, 21, 64, 70}) {
    const at::Tensor input = channels_last({5, channels, 19, 13}, 1).add_(2);
    const at::Tensor gradient = channels % 2 == 0 ? channels_last(input.sizes(), 2) : seeded(input.sizes(), 2);
    const at::Tensor terms = seeded({4, channels}, 3);
    const auto passes = [&](at::ScalarType type) {
      const Tensors each = terms.to(type).unbind();
      return Tensors{
          detail::channel_moments(input.to(type)),
          detail::channel_gradient_sums(gradient.to(type), input.to(type), each[0]).div(5 * 19 * 13),
          detail::batch_norm_input_gradient(gradient.to(type), input.to(type), each[0], each[1], each[2], each[3])};
    };
    const int64_t calls_before = detail::replaced_calls;
    const Tensors actual = passes(at::kFloat);
    const Tensors expected = passes(at::kDouble);
    EXPECT_EQ(detail::replaced_calls - calls_before, 3);
    EXPECT_TRUE(close(actual[0], expected[0], 1e-12)) << channels;
    EXPECT_TRUE(close(wide(actual[1]), expected[1], 1e-7)) << channels;
    EXPECT_TRUE(close(wide(actual[2]), expected[2], 1e-6)) << channels;
    EXPECT_EQ(actual[2].strides(), input.strides());
  }
}

TEST(OperatorsBatchNorm, MomentsHoldForManyValuesFarFromZero) {
  const at::Tensor input = seeded({400'000, 3}, 1).add_(1e6);
  input[0][1] = 0;  // The loop measures from the first row.
  input.select(1, 2).fill_(123456.7);
  const at::Tensor moments = detail::channel_moments(input);
  const at::Tensor expected = detail::channel_moments(wide(input));
  EXPECT_TRUE(close(moments[0], expected[0], 1e-6));
  EXPECT_TRUE(close(moments[1].slice(0, 0, 2).div(expected[1].slice(0, 0, 2)), moments.new_ones({2}), 1e-7));
  EXPECT_EQ(moments[1][2].item<double>(), 0);
}

}  // namespace
}  // namespace lockstep::testing
