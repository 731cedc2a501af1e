#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include <torch/nn/module.h>

#include <lockstep/distributed/data_parallel.h>
#include <lockstep/formats/weights.h>

#include "support/testing.h"

namespace lockstep::testing {

/// Two layers and three heads, whose weights depend on the seed alone. Its sizes fill no vector or cache line evenly.
struct Net : torch::nn::Module {
  static constexpr int64_t kInputs = 7;
  static constexpr int64_t kHidden = 37;
  static constexpr int64_t kOutputs = 3;

  explicit Net(uint64_t seed = 1, at::ScalarType type = at::kFloat) {
    const auto add = [&](const std::string& name, at::IntArrayRef shape) {
      return register_parameter(name, seeded(shape, ++seed * 1000, type) / 3);
    };
    first = add("first", {kInputs, kHidden});
    bias = add("bias", {kHidden});
    second = add("second", {kHidden, kHidden});
    for (const char* name : {"head_a", "head_b", "head_c"}) heads.push_back(add(name, {kHidden, kOutputs}));
  }

  [[nodiscard]] at::Tensor forward(const at::Tensor& inputs, size_t head = 0) const {
    return inputs.matmul(first).add(bias).tanh().matmul(second).tanh().matmul(heads[head]);
  }

  at::Tensor first, bias, second;
  std::vector<at::Tensor> heads;
};

/// A module of the given parameters, for tests that write their own loss.
inline std::shared_ptr<torch::nn::Module> module_of(const std::vector<NamedTensor>& parameters) {
  auto module = std::make_shared<torch::nn::Module>();
  for (const auto& [name, tensor] : parameters) module->register_parameter(name, tensor);
  return module;
}

inline at::Tensor mean_square(const at::Tensor& values) {
  return values.square().mean();
}

/// Small enough that Net fills several buckets.
inline const DataParallelOptions kSmallBuckets{.bucket_bytes = 512};

template <class Actual, class Expected>
void expect_same_weights(const Actual& actual, const Expected& expected, double tolerance) {
  const TensorMap wanted = weights_of(expected);
  ASSERT_EQ(weights_of(actual).size(), wanted.size());
  for (const auto& [name, tensor] : weights_of(actual)) EXPECT_TRUE(close(tensor, wanted.at(name), tolerance)) << name;
}

template <class Expected>
void expect_same_gradients(const DataParallelBase& actual, const Expected& expected, double tolerance = 1e-6) {
  const TensorMap wanted = weights_of(expected);
  for (const auto& [name, tensor] : actual.named_parameters())
    EXPECT_TRUE(close(tensor.grad(), wanted.at(name).grad(), tolerance)) << name;
}

/// Replicas must agree to the bit, or they would drift apart.
inline void expect_ranks_agree(const DataParallelBase& model) {
  for (const auto& [name, tensor] : model.named_parameters())
    EXPECT_TRUE(close(tensor, world().all_gather(tensor).front())) << name;
}

}  // namespace lockstep::testing
