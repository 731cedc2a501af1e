#pragma once

#include <functional>
#include <memory>
#include <optional>

#include <lockstep/distributed/data_parallel.h>
#include <lockstep/distributed/optim/torch_optimizer.h>
#include <lockstep/engine/data/batch.h>
#include <lockstep/engine/engine.h>
#include <lockstep/engine/grad_scaler.h>
#include <lockstep/engine/loss.h>

namespace lockstep {

/// What a supervised step returns. Nothing in it keeps an autograd graph.
struct SupervisedOutput {
  /// This rank's, on its device. Both are undefined if it had no samples. Under autocast, predictions are float32.
  at::Tensor predictions;
  at::Tensor targets;

  /// The mean loss over all ranks of the latest optimizer step that had weight. Undefined before the first step, and in
  /// an evaluator.
  at::Tensor loss;

  [[nodiscard]] NamedValues named_values() const {
    return loss.defined() ? NamedValues{{"loss", loss.item<double>()}} : NamedValues();
  }
};

using SupervisedEngine = Engine<Batch, SupervisedOutput>;

/// Turns a batch's inputs into predictions.
using Forward = std::function<at::Tensor(const at::Tensor& inputs)>;

struct TrainerOptions {
  /// Iterations for each optimizer step. An epoch's last step may have fewer, and is weighted rightly.
  int64_t accumulation_steps = 1;

  /// Clips the gradient of each step to this 2-norm, after it is combined across ranks.
  std::optional<double> max_grad_norm;

  /// For a model whose `forward` does not take one tensor and return one.
  Forward forward;

  /// A 16-bit one runs the model and the loss under Autocast. Float16 adds a GradScaler, which checkpoints hold.
  Precision precision = Precision::Float32;
  GradScalerOptions scaler;
};

struct EvaluatorOptions {
  Forward forward;
  Precision precision = Precision::Float32;
};

/// A supervised trainer fires it after each optimizer step, before the gradients are cleared. Its filters count steps.
inline const Event kOptimizerStepped("OptimizerStepped");

namespace detail {

template <class Module>
Forward forward_of(const DataParallel<Module>& model, Forward custom) {
  if (custom) return custom;
  if constexpr (requires(at::Tensor inputs) { model->forward({inputs}).toTensor(); }) {
    return [model](const at::Tensor& inputs) { return model(inputs).toTensor(); };
  } else if constexpr (requires(at::Tensor inputs) {
                         { model->forward(inputs) } -> std::convertible_to<at::Tensor>;
                       }) {
    return [model](const at::Tensor& inputs) -> at::Tensor { return model(inputs); };
  } else {
    fail(
        "the model's forward does not take one tensor and return one, so the option 'forward' has to say how to call "
        "it");
  }
}

/// `owner` keeps an adapter alive, if `optimizer` is one.
SupervisedEngine make_trainer(const DataParallelBase& model, Optimizer& optimizer, std::shared_ptr<void> owner,
                              LossFunction loss, TrainerOptions options);
SupervisedEngine make_evaluator(const DataParallelBase& model, EvaluatorOptions options);

}  // namespace detail

/// An engine that trains `model` on each Batch. Its checkpoints hold the model and the optimizer, which is one of
/// Lockstep's or of `torch::optim`, and must outlive it. A rank with no samples in a batch skips the model, unless that
/// holds collectives.
template <class Module, class AnyOptimizer>
SupervisedEngine supervised_trainer(const DataParallel<Module>& model, AnyOptimizer& optimizer, LossFunction loss,
                                    TrainerOptions options = {}) {
  options.forward = detail::forward_of(model, std::move(options.forward));
  if constexpr (std::derived_from<AnyOptimizer, Optimizer>) {
    return detail::make_trainer(model, optimizer, nullptr, std::move(loss), std::move(options));
  } else {
    const auto adapter = std::make_shared<TorchOptimizer>(model, optimizer);
    return detail::make_trainer(model, *adapter, adapter, std::move(loss), std::move(options));
  }
}

/// An engine that runs `model` on each Batch without gradients, for metrics to attach to. For the length of a run the
/// model is in evaluation mode, with rank 0's buffers on every rank.
template <class Module>
SupervisedEngine supervised_evaluator(const DataParallel<Module>& model, EvaluatorOptions options = {}) {
  options.forward = detail::forward_of(model, std::move(options.forward));
  return detail::make_evaluator(model, std::move(options));
}

}  // namespace lockstep
