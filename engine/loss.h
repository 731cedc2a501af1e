#pragma once

#include <functional>
#include <optional>
#include <utility>

#include <lockstep/distributed/data_parallel.h>
#include <lockstep/engine/class_dim.h>

namespace lockstep {

/// A mean loss, and how many samples or tokens it is the mean of. A bare tensor counts once for each row of the batch,
/// unless a trainer sees from its graph that this is wrong.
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
/// For classes along another, use CrossEntropy.
WeightedLoss cross_entropy(const at::Tensor& logits, const at::Tensor& targets);

/// `cross_entropy` of a linear layer's logits, which never exist whole and are skipped at ignored targets. `features`
/// is [..., width], `weight` [classes, width], `bias` [classes] or undefined, and `targets` has a class for each
/// position of `features`. A 16-bit `weight` is taken in the type of `features`.
WeightedLoss linear_cross_entropy(const at::Tensor& features, const at::Tensor& weight, const at::Tensor& bias,
                                  const at::Tensor& targets);

struct CrossEntropyOptions {
  /// How much each class counts, in one dimension. Undefined for 1 each.
  at::Tensor class_weights;

  double label_smoothing = 0;
  int64_t ignored_target = kIgnoredTarget;
  ClassDim class_dim = {};
};

/// PyTorch's `CrossEntropyLoss`, as a LossFunction. With class weights its mean is over the targets' weights, so it
/// counts by their sum, where the number of samples would give another gradient on each rank count.
class CrossEntropy {
 public:
  explicit CrossEntropy(CrossEntropyOptions options = {});

  WeightedLoss operator()(const at::Tensor& logits, const at::Tensor& targets) const;

 private:
  [[nodiscard]] WeightedLoss of_classes_second(const at::Tensor& logits, const at::Tensor& targets) const;

  CrossEntropyOptions options_;
  mutable at::Tensor weights_beside_logits_;
};

/// The mean squared error, weighted by the number of elements. The shapes must be equal.
WeightedLoss mean_squared_error(const at::Tensor& predictions, const at::Tensor& targets);

}  // namespace lockstep
