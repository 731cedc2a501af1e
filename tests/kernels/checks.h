#pragma once

// ctest runs the suites named Operators* with each choice of LOCKSTEP_OPERATORS. The reference is LibTorch's own
// kernel in float64, which Lockstep never replaces.

#include <functional>
#include <random>
#include <vector>

#include <lockstep/core/environment.h>
#include <lockstep/kernels/kernels.h>

#include "support/testing.h"

namespace lockstep::testing {

using Tensors = std::vector<at::Tensor>;

inline at::Tensor wide(const at::Tensor& tensor) {
  return tensor.to(at::kDouble);
}

inline bool uses_own_products() {
  return detail::process_variable("LOCKSTEP_OPERATORS").value_or("").starts_with("avx");
}

inline int64_t any_of(std::mt19937& random, std::initializer_list<int64_t> choices) {
  return std::data(choices)[random() % choices.size()];
}

/// Compares the result of `function`, and its gradients for a random one of the result, with those in float64. Returns
/// how many calls the replacements took.
inline int64_t expect_as_in_float64(const std::function<at::Tensor(const Tensors&)>& function, const Tensors& inputs,
                                    double tolerance) {
  const auto run = [&](at::ScalarType type) {
    Tensors leaves;
    for (const at::Tensor& input : inputs) leaves.push_back(input.detach().to(type).requires_grad_());
    Tensors results{function(leaves)};
    results[0].backward(seeded(results[0].sizes(), 7).to(type).contiguous(results[0].suggest_memory_format()));
    for (const at::Tensor& leaf : leaves) results.push_back(leaf.grad());
    return results;
  };
  const int64_t calls_before = detail::replaced_calls;
  const Tensors actual = run(at::kFloat);
  const int64_t calls = detail::replaced_calls - calls_before;
  const Tensors expected = run(at::kDouble);
  for (const at::MemoryFormat format : {at::MemoryFormat::Contiguous, at::MemoryFormat::ChannelsLast}) {
    EXPECT_EQ(actual[0].is_contiguous(format), expected[0].is_contiguous(format)) << "the result's layout differs";
  }
  for (size_t i = 0; i < actual.size(); ++i) {
    EXPECT_TRUE(close(wide(actual[i]), expected[i], tolerance)) << (i == 0 ? "the result" : "a gradient") << ' ' << i;
  }
  return calls;
}

}  // namespace lockstep::testing
