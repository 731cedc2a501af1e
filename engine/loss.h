#pragma once

#include <functional>
#include <optional>
#include <utility>

#include <lockstep/distributed/data_parallel.h>

namespace lockstep {

/// A mean loss, and how many samples or tokens it is the mean of. A bare tensor counts once for each row of the batch.
struct WeightedLoss {
  WeightedLoss(at::Tensor loss) : mean(std::move(loss)) {}  // NOLINT(google-explicit-constructor)
  WeightedLoss(at::Tensor loss, Weight count) : mean(std::move(loss)), weight(std::move(count)) {}

  at::Tensor mean;
  std::optional<Weight> weight;
};

using LossFunction = std::function<WeightedLoss(const at::Tensor& predictions, const at::Tensor& targets)>;

/// A class target that counts for nothing, such as padding.
inline constexpr int64_t kIgnoredTarget = -100;

/// PyTorch's `cross_entropy`, with classes along dimension 1, weighted by the number of targets that are not ignored.
WeightedLoss cross_entropy(const at::Tensor& logits, const at::Tensor& targets);

/// The mean squared error, weighted by the number of elements. The shapes must be equal.
WeightedLoss mean_squared_error(const at::Tensor& predictions, const at::Tensor& targets);

}  // namespace lockstep
