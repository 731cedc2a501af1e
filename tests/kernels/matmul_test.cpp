#include <cmath>

#include <ATen/TensorOperators.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/eye.h>
#include <ATen/ops/linear.h>
#include <torch/csrc/autograd/autograd.h>

#include <lockstep/kernels/narrow_product.h>
#include <lockstep/torch_internals/deferred_tensor.h>

#include "kernels/checks.h"

namespace lockstep::testing {
namespace {

/// By rows or by columns, perhaps with gaps or repeats.
at::Tensor laid_out(int64_t rows, int64_t columns, std::mt19937& random) {
  const uint64_t seed = random();
  const auto kind = random() % 8;
  if (kind == 0) return seeded({rows, columns + 3}, seed).narrow(1, 1, columns);
  if (kind == 1) return seeded({columns, rows + 5}, seed).narrow(1, 2, rows).t();
  if (kind == 2) return seeded({rows, 2 * columns}, seed).slice(1, 0, 2 * columns, 2);
  if (kind == 3) return seeded({1, columns}, seed).expand({rows, columns});
  return kind % 2 == 0 ? seeded({rows, columns}, seed) : seeded({columns, rows}, seed).t();
}

TEST(OperatorsMatmul, MatchesLibTorchForAnyShapeAndLayout) {
  std::mt19937 random(1);
  const std::array<int64_t, 11> lengths{0, 1, 9, 17, 27, 64, 130, 191, 256, 301, 530};
  const int64_t products_before = detail::replaced_calls;
  for (int round = 0; round < 1500; ++round) {
    const auto length = [&] { return lengths[random() % lengths.size()]; };
    const std::array<int64_t, 3> sizes{length(), length(), length()};
    const at::Tensor left = laid_out(sizes[0], sizes[1], random);
    const at::Tensor right = laid_out(sizes[1], sizes[2], random);
    const at::Tensor addend = round % 2 == 0 ? seeded({sizes[2]}, round) : laid_out(sizes[0], sizes[2], random);
    const double beta = round % 5 == 0 ? 0.5 : 1;
    EXPECT_TRUE(close(wide(left.mm(right)), wide(left).mm(wide(right)), 1e-4));
    EXPECT_TRUE(close(wide(at::addmm(addend, left, right, beta)),
                      at::addmm(wide(addend), wide(left), wide(right), beta), 1e-4));
  }
  EXPECT_GT(detail::replaced_calls - products_before, 100);
}

TEST(OperatorsMatmul, GivesLinearItsGradientsAndTheSameBitsAtAnyAddress) {
  const auto gradients = [](at::ScalarType type, int64_t offset) {
    const at::Tensor inputs = seeded({int64_t{140} * 90 + offset}, 0)
                                  .to(type)
                                  .narrow(0, offset, int64_t{140} * 90)
                                  .view({140, 90})
                                  .copy_(seeded({140, 90}, 1))
                                  .requires_grad_();
    const at::Tensor weight = seeded({170, 90}, 2).to(type).requires_grad_();
    at::linear(inputs, weight, seeded({170}, 3).to(type)).sin().sum().backward();
    return std::pair(wide(inputs.grad()), wide(weight.grad()));
  };
  const int64_t products_before = detail::replaced_calls;
  const auto [for_inputs, for_weight] = gradients(at::kFloat, 0);
  EXPECT_EQ(detail::replaced_calls - products_before, 3);
  EXPECT_TRUE(close(for_inputs, gradients(at::kDouble, 0).first, 1e-4));
  EXPECT_TRUE(close(for_weight, gradients(at::kDouble, 0).second, 1e-4));
  EXPECT_TRUE(close(for_weight, gradients(at::kFloat, 3).second));
}

/// With the same gaps and repeats.
at::Tensor narrowed(const at::Tensor& matrix, at::ScalarType type) {
  const auto elements = static_cast<int64_t>(matrix.storage().nbytes() / sizeof(float));
  return matrix.as_strided({elements}, {1}, 0)
      .to(type)
      .as_strided(matrix.sizes(), matrix.strides(), matrix.storage_offset());
}

TEST(OperatorsMatmul, TakesANarrowMatrixAsItsWidenedCopy) {
  std::mt19937 random(2);
  for (int round = 0; round < 300; ++round) {
    const auto length = [&] { return any_of(random, {0, 1, 7, 9, 33, 48, 130, 401}); };
    const int64_t depth = length();
    const at::Tensor left = laid_out(length(), depth, random);
    const at::Tensor right = narrowed(laid_out(depth, length(), random), round % 2 == 0 ? at::kBFloat16 : at::kHalf);
    const at::Tensor bias = seeded({right.size(1)}, round);
    const int64_t calls_before = detail::replaced_calls;
    const at::Tensor product = detail::narrow_product(left, right, bias);
    const bool is_own = detail::replaced_calls > calls_before;
    EXPECT_TRUE(close(wide(product), wide(bias).addmm(wide(left), wide(right)), 1e-4));
    if (is_own && uses_own_products() && std::min(left.size(0), right.size(1)) >= 8) {
      EXPECT_TRUE(product.equal(bias.addmm(left, right.to(at::kFloat))));
    }
  }
}

TEST(OperatorsMatmul, WidensEveryFinite16BitNumberExactly) {
  const at::Tensor bits = at::arange(-(1 << 15), 1 << 15, at::kInt).to(at::kShort).view({256, 256});
  for (const at::ScalarType type : {at::kBFloat16, at::kHalf}) {
    const at::Tensor numbers = bits.view(type).nan_to_num(0, 0, 0);
    for (const at::Tensor& right : {numbers, numbers.t()})
      EXPECT_TRUE(detail::narrow_product(at::eye(256), right).equal(right.to(at::kFloat)));
  }
}

TEST(OperatorsMatmul, TakesALargeNarrowMatrixOfAnyStridesThatIsDeferred) {
  const at::Tensor values = seeded({1100, 2200}, 1).to(at::kBFloat16);
  const at::Tensor deferred =
      detail::loaded_on_use(detail::TensorLayout::of(values), at::kCPU, [&] { return values.alias(); });
  // Only widening in blocks suits a bias with gaps.
  for (const int64_t step : {1, 2}) {
    for (const at::Tensor& right : {deferred, deferred.t()}) {
      const at::Tensor left = seeded({9, right.size(0)}, 2);
      const at::Tensor bias = seeded({right.size(1), step}, 3).select(1, 0);
      EXPECT_TRUE(
          close(wide(detail::narrow_product(left, right, bias)), wide(bias).addmm(wide(left), wide(right)), 1e-3));
    }
  }
}

TEST(OperatorsMatmul, TakesANarrowMatrixWithTensorsWhoseMemoryIsNotTheirValues) {
  const at::Tensor left = seeded({9, 9}, 1), right = seeded({9, 9}, 2).to(at::kBFloat16);
  const at::Tensor leaf = left.detach().requires_grad_();
  const at::Tensor zeroes = torch::autograd::grad({leaf.sgn().sum()}, {leaf})[0];
  ASSERT_TRUE(zeroes._is_zerotensor());
  const at::Tensor product = left.mm(right.to(at::kFloat));
  EXPECT_TRUE(close(detail::narrow_product(zeroes, right, left), left));
  EXPECT_TRUE(close(detail::narrow_product(left, right, zeroes), product, 1e-5));
  EXPECT_TRUE(close(detail::narrow_product(left._neg_view(), right), -product, 1e-5));
  EXPECT_TRUE(close(detail::narrow_product(left, right._neg_view()), -product, 1e-5));
  EXPECT_TRUE(close(detail::narrow_product(left, right, left._neg_view()), product - left, 1e-5));
}

TEST(OperatorsMatmul, KeepsNanAndLibTorchsErrors) {
  const at::Tensor matrix = seeded({128, 128}, 1);
  const at::Tensor with_nan = matrix.clone();
  with_nan[3][5] = NAN;
  EXPECT_EQ(with_nan.mm(matrix.mul(0)).isnan().sum().item<int>(), 128);
  EXPECT_TRUE(throws([&] { matrix.mm(seeded({129, 128}, 2)); }, {"cannot be multiplied"}));
  EXPECT_TRUE(throws([&] { matrix.mm(wide(matrix)); }, {"same dtype"}));
  EXPECT_THROW(at::addmm(seeded({127}, 2), matrix, matrix), c10::Error);
}

}  // namespace
}  // namespace lockstep::testing
