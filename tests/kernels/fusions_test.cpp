#include <lockstep/kernels/fusions.h>

#include <cmath>
#include <utility>

#include <ATen/Parallel.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/linspace.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/tensor.h>
#include <torch/csrc/autograd/autograd.h>

#include "kernels/checks.h"

namespace lockstep::testing {
namespace {

at::Tensor rms_norm_of(const Tensors& inputs) {
  const auto written = [](at::TensorList in) {
    const at::Tensor normed = in[0] * (in[0].pow(2).mean(-1, true) + 0.01).rsqrt();
    return in.size() > 1 ? in[1] * normed : normed;
  };
  return detail::fused_rms_norm(inputs, written, 0.01);
}

at::Tensor written_rotation(at::TensorList in) {
  const Tensors halves = in[0].chunk(2, -1);
  return in[0] * in[1] + at::cat({-halves[1], halves[0]}, -1) * in[2];
}

/// The reference in float64 is the chain as written.
at::Tensor rotation_of(const Tensors& in) {
  return in[0].scalar_type() == at::kDouble ? written_rotation(in) : detail::fused_rotation(in, written_rotation);
}

/// Of [rows, heads, positions, width], with tables whose halves differ.
at::Tensor heads_rotated(const Tensors& in) {
  const auto table = [&](uint64_t seed) {
    return seeded({in[0].size(0), 1, in[0].size(2), in[0].size(3)}, seed).to(in[0].scalar_type());
  };
  return rotation_of({in[0], table(8), table(9)});
}

at::Tensor silu_gate_of(const Tensors& inputs) {
  return detail::fused_silu_gate(inputs, [](at::TensorList in) { return at::silu(in[0]) * in[1]; });
}

at::Tensor gelu_gate_of(const Tensors& inputs) {
  return detail::fused_gelu_gate(inputs, [](at::TensorList in) { return at::gelu(in[0], "tanh") * in[1]; });
}

auto slope_of(at::Tensor (*function)(const Tensors&)) {
  return
      [=](const Tensors& in) { return torch::autograd::grad({function(in).sin().sum()}, {in[0]}, {}, true, true)[0]; };
}

TEST(OperatorsFusions, MatchTheChainsAtAnyWidth) {
  for (const int64_t width : {1, 2, 7, 8, 15, 16, 17, 33, 290}) {
    SCOPED_TRACE(width);
    const at::Tensor x = seeded({3, 50, width}, 1);
    EXPECT_EQ(expect_as_in_float64(rms_norm_of, {x, seeded({width}, 2)}, 2e-5), 2);
    EXPECT_EQ(expect_as_in_float64(rms_norm_of, {x}, 1e-5), 2);
    EXPECT_EQ(expect_as_in_float64(silu_gate_of, {x * 4, seeded(x.sizes(), 2)}, 2e-6), 2);
    EXPECT_EQ(expect_as_in_float64(gelu_gate_of, {x * 4, seeded(x.sizes(), 2)}, 2e-6), 2);
    EXPECT_EQ(expect_as_in_float64(heads_rotated, {seeded({2, 25, 3, 2 * width}, 1).transpose(1, 2)}, 1e-6), 2);
  }
  EXPECT_EQ(expect_as_in_float64(rms_norm_of, {seeded({9}, 1), seeded({9}, 2)}, 1e-6), 2);
}

TEST(OperatorsFusions, GatesAreRightOverTheWholeRange) {
  const at::Tensor gates =
      at::cat({at::linspace(-40, 40, 10001), at::tensor({-1e15F, -90.0F, 1e-30F, 90.0F, 1e15F, NAN})});
  const auto relative = [&](const auto& gate) {
    return [&](const Tensors& in) { return gate(in) / (1 + gates.abs()); };
  };
  expect_as_in_float64(relative(silu_gate_of), {gates, gates.new_ones(gates.sizes())}, 1e-6);
  expect_as_in_float64(relative(gelu_gate_of), {gates, gates.new_ones(gates.sizes())}, 1e-6);
}

TEST(OperatorsFusions, TakeRowsWhereverTheyLie) {
  const auto of_halves = [](const Tensors& in) { return silu_gate_of(in[0].chunk(2, -1)); };
  EXPECT_EQ(expect_as_in_float64(of_halves, {seeded({70, 24}, 1)}, 1e-6), 2);
  const auto of_a_part = [](const Tensors& in) { return heads_rotated({in[0].transpose(1, 2).narrow(3, 0, 6)}); };
  EXPECT_EQ(expect_as_in_float64(of_a_part, {seeded({2, 5, 3, 10}, 1)}, 1e-6), 2);
  const at::Tensor heads = seeded({2, 30, 3, 12}, 1).transpose(1, 2);
  EXPECT_EQ(expect_as_in_float64(rms_norm_of, {heads, seeded({12}, 2)}, 2e-5), 2);

  // The gradient comes transposed, and then expanded.
  EXPECT_EQ(expect_as_in_float64([](const Tensors& in) { return heads_rotated(in).mT(); }, {heads}, 1e-6), 2);
  EXPECT_EQ(expect_as_in_float64([](const Tensors& in) { return rms_norm_of(in).sum(1); }, {heads}, 1e-5), 2);

  const at::Tensor leaf = heads.detach().requires_grad_();
  const at::Tensor rotated = heads_rotated({leaf});
  EXPECT_EQ(rotated.strides(), heads.strides());
  EXPECT_EQ(torch::autograd::grad({rotated}, {leaf}, {heads.contiguous()})[0].strides(), heads.strides());
}

TEST(OperatorsFusions, LeaveTheRestToTheChainAsWritten) {
  const at::Tensor x = seeded({6, 6}, 1);
  EXPECT_EQ(expect_as_in_float64(rms_norm_of, {x.t(), x[0]}, 1e-5), 0);
  EXPECT_EQ(expect_as_in_float64(rms_norm_of, {x, seeded({1}, 2)}, 1e-5), 0);
  EXPECT_EQ(expect_as_in_float64(rms_norm_of, {x, seeded({6, 6}, 2)}, 1e-5), 0);
  EXPECT_EQ(expect_as_in_float64(rms_norm_of, {seeded({0, 6}, 1), x[0]}, 0), 0);
  EXPECT_EQ(expect_as_in_float64(silu_gate_of, {x, x[0]}, 1e-6), 0);
  EXPECT_EQ(expect_as_in_float64(silu_gate_of, {x[0], x}, 1e-6), 0);
  EXPECT_EQ(expect_as_in_float64(rotation_of, {x, x.cos(), x.sin()}, 1e-6), 0) << "the tables are trained";
  EXPECT_EQ(rotation_of({x[0], x.cos(), x.sin()}).sizes(), x.sizes());
  EXPECT_TRUE(close(silu_gate_of({x._neg_view(), x}), at::silu(-x) * x));
  EXPECT_TRUE(throws([&] { silu_gate_of({x, seeded({5, 6}, 2)}); }, {"must match"}));
}

TEST(OperatorsFusions, GiveOnlyTheGradientsThatAreWanted) {
  for (const auto function : {rms_norm_of, silu_gate_of}) {
    const Tensors inputs{seeded({70, 9}, 1), function == rms_norm_of ? seeded({9}, 2) : seeded({70, 9}, 2)};
    for (const size_t trained : {0, 1}) {
      const auto of_one = [&](const Tensors& in) {
        const at::Tensor frozen = inputs[1 - trained].to(in[0].scalar_type());
        return function(trained == 0 ? Tensors{in[0], frozen} : Tensors{frozen, in[0]});
      };
      EXPECT_EQ(expect_as_in_float64(of_one, {inputs[trained]}, 1e-5), 2);
    }
  }
}

TEST(OperatorsFusions, TakeRowsThatOverlap) {
  const at::Tensor line = seeded({12}, 1);
  const auto windows = [](const Tensors& in) { return in[0].unfold(-1, 10, 1); };
  expect_as_in_float64([&](const Tensors& in) { return rms_norm_of({windows(in)}); }, {line}, 1e-5);
  expect_as_in_float64([&](const Tensors& in) { return silu_gate_of({windows(in), windows(in)}); }, {line}, 1e-5);
}

TEST(OperatorsFusions, BearABackwardPassThatEndsAtTheirResult) {
  const at::Tensor leaf = seeded({1, 2, 3, 4}, 1).requires_grad_();
  const at::Tensor rotated = heads_rotated({leaf});
  torch::autograd::backward({rotated.square().sum()}, {}, std::nullopt, false, {rotated});
  EXPECT_TRUE(close(rotated.grad(), 2 * rotated));
  EXPECT_FALSE(leaf.grad().defined());
}

TEST(OperatorsFusions, TakeAGradientOfZeroesThatHasNoMemory) {
  for (const at::Tensor& x : {seeded({2, 3, 4, 6}, 1), seeded({2, 3, 6, 4}, 1).mT()}) {
    for (const auto function : {rms_norm_of, heads_rotated})
      expect_as_in_float64([&](const Tensors& in) { return function(in).sgn(); }, {x}, 0);
  }
}

TEST(OperatorsFusions, CanBeDifferentiatedTwice) {
  const at::Tensor x = seeded({2, 3, 4, 6}, 1);
  EXPECT_GT(expect_as_in_float64(slope_of(rms_norm_of), {x, seeded({6}, 2)}, 2e-5), 0);
  EXPECT_GT(expect_as_in_float64(slope_of(silu_gate_of), {x, x.flip(0)}, 1e-5), 0);
  EXPECT_GT(expect_as_in_float64(slope_of(heads_rotated), {x}, 1e-5), 0);
}

TEST(OperatorsFusions, ARotationThatTheLoopsDoNotSuitIsNotLeftAsWritten) {
  const at::Tensor strided = seeded({2, 3, 6, 4}, 1).mT();
  EXPECT_EQ(expect_as_in_float64(heads_rotated, {strided}, 1e-6), 0);
  EXPECT_EQ(expect_as_in_float64(slope_of(heads_rotated), {strided}, 1e-5), 0);
  const Tensors mixed{strided.to(at::kBFloat16), seeded({4, 6}, 2), seeded({4, 6}, 3)};
  EXPECT_TRUE(close(detail::fused_rotation(mixed, nullptr), written_rotation(mixed), 1e-6));
}

TEST(OperatorsFusions, ARotationDoesNotKeepItsInput) {
  const at::Tensor leaf = seeded({1, 2, 3, 4}, 1).requires_grad_();
  at::Tensor x = leaf * 2;
  const c10::Storage memory = x.storage();
  const at::Tensor rotated = heads_rotated({std::exchange(x, {})});
  EXPECT_TRUE(rotated.requires_grad());
  EXPECT_EQ(memory.use_count(), 1);
}

TEST(OperatorsFusions, ANormHasTheSameBitsOnAnyThreadsAndAlignment) {
  const auto gradients = [](int64_t offset) {
    const at::Tensor x =
        at::cat({seeded({offset}, 0), seeded({int64_t{700} * 300}, 1)}).slice(0, offset).view({700, 300});
    const Tensors leaves{x.detach().requires_grad_(), seeded({300}, 2).requires_grad_()};
    const Tensors found = torch::autograd::grad({rms_norm_of(leaves)}, leaves, {seeded({700, 300}, 3)});
    return at::cat({found[0].flatten(), found[1]});
  };
  const at::Tensor expected = gradients(0);
  const int threads = at::get_num_threads();
  at::set_num_threads(1);
  const at::Tensor actual = gradients(3);
  at::set_num_threads(threads);
  EXPECT_TRUE(close(actual, expected));
}

}  // namespace
}  // namespace lockstep::testing
