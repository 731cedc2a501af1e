#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <lockstep/distributed/data_parallel.h>
#include <lockstep/distributed/optim/torch_optimizer.h>
#include <lockstep/engine/data/batch.h>
#include <lockstep/engine/engine.h>
#include <lockstep/engine/grad_scaler.h>
#include <lockstep/engine/loss.h>
#include <lockstep/engine/micro_batch.h>
#include <lockstep/engine/model_call.h>

namespace lockstep {

/// What a supervised step returns. Nothing in it keeps an autograd graph.
struct SupervisedOutput {
  /// This rank's, on its device. Both are undefined if it had no samples. Under autocast, predictions are float32.
  at::Tensor predictions;
  at::Tensor targets;

  /// The mean loss over all ranks of the latest optimizer step that had weight. Undefined before the first step, and in
  /// an evaluator.
  at::Tensor loss;

  /// This rank's loss on this batch, with its weight, if one was computed. The metric OwnLoss averages it.
  std::optional<WeightedLoss> own_loss = {};

  /// In exact mode, and with a loader's `micro_batch_size` or `tokens`, the output of each of this rank's pieces, which
  /// is what metrics take in. The members above then join those. Predictions and targets are undefined if the pieces'
  /// shapes do not allow that.
  std::vector<SupervisedOutput> pieces = {};
  detail::Piece detail_piece = {};       ///< Of one of those.
  std::string detail_loss_refusal = {};  ///< Why there is no `own_loss`, although the model returned one.
  bool detail_is_packed = false;         ///< Whether the samples share one row.

  [[nodiscard]] NamedValues named_values() const {
    return loss.defined() ? NamedValues{{"loss", loss.item<double>()}} : NamedValues();
  }
};

using SupervisedEngine = Engine<Batch, SupervisedOutput>;

/// What a step function makes of a batch. A trainer needs only the loss, and a function may return that alone.
struct StepResult {
  at::Tensor predictions;
  at::Tensor targets;
  std::optional<WeightedLoss> loss;
  std::string detail_loss_refusal = {};
};

struct TrainerOptions {
  /// Iterations for each optimizer step. An epoch's last step may have fewer, and is weighted rightly.
  int64_t accumulation_steps = 1;

  /// Clips the gradient of each step to this 2-norm, after it is combined across ranks.
  std::optional<double> max_grad_norm;

  /// For a model whose `forward` takes more than the batch's inputs.
  Forward forward;

  /// A 16-bit one runs the model and the loss under Autocast. Float16 adds a GradScaler, which checkpoints hold.
  Precision precision = Precision::Float32;
  GradScalerOptions scaler;

  /// Whether the output has the predictions. Without them no metric can read them, but a language model's logits are
  /// freed during backward, and do not add up over a rank's pieces.
  bool keeps_predictions = true;
};

struct EvaluatorOptions {
  Forward forward;
  Precision precision = Precision::Float32;

  /// Whether the output has the predictions. Without them only OwnLoss has something to read, and an exported model
  /// computes only its loss.
  bool keeps_predictions = true;
};

/// Stands in for the loss function of an exported model that returns its own loss.
inline constexpr struct OwnLossTag {
  explicit constexpr OwnLossTag(int /*unused*/) {}
} kOwnLoss{0};

/// A supervised trainer fires it after each optimizer step, before the gradients are cleared. Its filters count steps.
inline const Event kOptimizerStepped("OptimizerStepped");

namespace detail {

/// A rank's pieces of a global batch, as a micro-batch for each.
struct StepBatch {
  std::vector<MicroBatch<StepResult>> parts;
  std::vector<Piece> rounds = {};
  std::shared_ptr<const Division> division = {};
};

/// The weighted mean of their own losses, if any has one. It does not wait for a GPU.
std::optional<WeightedLoss> joined_loss(const std::vector<SupervisedOutput>& outputs);

/// The part of a trainer or an evaluator that does not depend on the batch type.
class SupervisedStep {
 public:
  virtual ~SupervisedStep() = default;
  virtual SupervisedOutput run(EngineBase& engine, const StepBatch& batch) = 0;

  /// The engine must keep this object alive.
  virtual void attach_to(EngineBase& engine) = 0;

  /// Whether a step takes several batches.
  [[nodiscard]] virtual bool accumulates() const { return false; }

  [[nodiscard]] virtual bool keeps_predictions() const = 0;
};

/// `owner` keeps an adapter alive, if `optimizer` is one.
std::shared_ptr<SupervisedStep> training_step(const DataParallelBase& model, Optimizer& optimizer,
                                              std::shared_ptr<void> owner, const TrainerOptions& options);
std::shared_ptr<SupervisedStep> evaluation_step(const DataParallelBase& model, Precision precision,
                                                bool keeps_predictions);

template <class AnyOptimizer>
std::shared_ptr<SupervisedStep> training_step(const DataParallelBase& model, AnyOptimizer& optimizer,
                                              const TrainerOptions& options) {
  if constexpr (std::derived_from<AnyOptimizer, Optimizer>) {
    return training_step(model, optimizer, nullptr, options);
  } else {
    const auto adapter = std::make_shared<TorchOptimizer>(model, optimizer);
    return training_step(model, *adapter, adapter, options);
  }
}

/// So that a model that cannot be evaluated is refused before it is trained.
template <class Module>
std::shared_ptr<SupervisedStep> evaluation_step(const DataParallel<Module>& model, const EvaluatorOptions& options) {
  if constexpr (requires { model->detail_check_mode(false); }) model->detail_check_mode(false);
  return evaluation_step(model, options.precision, options.keeps_predictions);
}

/// `part_of` makes a MicroBatch of each piece, given the run's Division too.
template <class AnyBatch, class PartOf>
auto make_engine_of_parts(const World& world, const std::shared_ptr<SupervisedStep>& step, const PartOf& part_of) {
  using Made = Engine<AnyBatch, SupervisedOutput>;
  Made engine(world, /*takes_pieces=*/true, [=](EngineBase& running, const AnyPieces& pieces) {
    StepBatch batch{.rounds = pieces.detail_rounds, .division = running.detail_division()};
    for (size_t round = 0; round < pieces.detail_batches.size(); ++round)
      batch.parts.push_back(part_of(pieces.detail_batch<AnyBatch>(round), *batch.division));
    return step->run(running, batch);
  });
  // A run that resumes after an epoch's last iteration has no step before that epoch's end, whose handlers read the
  // loss.
  engine.hooks().after_restoring.emplace_back([](EngineBase& running) {
    auto& state = static_cast<Made&>(running).state();
    if (state.detail_latest_loss.defined() && !state.output)
      state.output = SupervisedOutput{.loss = state.detail_latest_loss};
  });
  step->attach_to(engine);
  return engine;
}

template <BatchFunction Function>
auto make_engine(const World& world, const std::shared_ptr<SupervisedStep>& step, Function function) {
  using AnyBatch = BatchTakenBy<Function>;
  auto as_result = [function = std::move(function)](AnyBatch& batch) mutable -> StepResult {
    if constexpr (std::same_as<std::invoke_result_t<Function&, AnyBatch&>, StepResult>) {
      return function(batch);
    } else if constexpr (std::convertible_to<std::invoke_result_t<Function&, AnyBatch&>, at::Tensor>) {
      return {.loss = WeightedLoss(static_cast<at::Tensor>(function(batch)))};
    } else {
      return {.loss = function(batch)};
    }
  };
  return make_engine_of_parts<AnyBatch>(world, step,
                                        [held = std::make_shared<decltype(as_result)>(std::move(as_result)),
                                         device = world.device()](const AnyBatch& batch, const Division& /*division*/) {
                                          return micro_batch<StepResult>(batch, *held, device);
                                        });
}

/// Without `loss`, the model's own counts.
SupervisedEngine make_batch_engine(const DataParallelBase& model, const std::shared_ptr<SupervisedStep>& step,
                                   ModelCall call, LossFunction loss, bool training);

}  // namespace detail

/// An engine that trains `model` on each Batch. Its checkpoints hold the model and the optimizer, which is one of
/// Lockstep's or of `torch::optim`, and must outlive it. A rank with no samples in a batch skips the model, unless that
/// holds collectives.
///
/// The model gets the batch's `arguments()`. Of several outputs, `loss` gets the one named "logits", or the only one
/// that is more than a single number.
template <class Module, class AnyOptimizer>
SupervisedEngine supervised_trainer(const DataParallel<Module>& model, AnyOptimizer& optimizer, LossFunction loss,
                                    TrainerOptions options = {}) {
  if (!loss) detail::fail("supervised_trainer needs a loss function");
  detail::ModelCall call = detail::call_of(model, std::move(options.forward));
  return detail::make_batch_engine(model, detail::training_step(model, optimizer, options), std::move(call),
                                   std::move(loss), /*training=*/true);
}

/// The same for a model that returns its own loss, and gets the targets as its labels. A step's loss is that of all its
/// samples as one batch. Where the batch is divided, it throws for a loss that cannot be had from the parts. The model
/// runs as its `only_loss()`, so the output has no predictions.
template <class AnyOptimizer>
SupervisedEngine supervised_trainer(const DataParallel<ExportedModel>& model, AnyOptimizer& optimizer,
                                    OwnLossTag /*loss*/ = kOwnLoss, const TrainerOptions& options = {}) {
  if (options.forward) detail::fail("supervised_trainer's option 'forward' needs a loss function, not the model's own");
  if (!model->returns_loss()) {
    detail::fail(
        "supervised_trainer needs a loss function, since the model returns no loss. To use its own, export it ",
        "with its labels");
  }
  return detail::make_batch_engine(model, detail::training_step(model, optimizer, options), detail::call_of(model),
                                   nullptr, /*training=*/true);
}

/// The same for any batch and any model. `step` takes the batch, on the rank's device, calls the model, and returns the
/// loss or a StepResult. The type of its parameter is the engine's batch type.
template <class AnyOptimizer, detail::BatchFunction Step>
auto supervised_trainer(const DataParallelBase& model, AnyOptimizer& optimizer, Step step,
                        const TrainerOptions& options = {}) {
  if (options.forward)
    detail::fail("the option 'forward' does not go with a step function, which calls the model itself");
  return detail::make_engine(model.world(), detail::training_step(model, optimizer, options), std::move(step));
}

/// An engine that runs `model` on each Batch without gradients, for metrics to attach to. For the length of a run the
/// model is in evaluation mode, with rank 0's buffers on every rank.
template <class Module>
SupervisedEngine supervised_evaluator(const DataParallel<Module>& model, const EvaluatorOptions& options = {}) {
  return detail::make_batch_engine(model, detail::evaluation_step(model, options),
                                   detail::call_of(model, options.forward), nullptr, /*training=*/false);
}

/// The same with a step function, which may be the trainer's.
template <class Module, detail::BatchFunction Step>
auto supervised_evaluator(const DataParallel<Module>& model, Step step, const EvaluatorOptions& options = {}) {
  if (options.forward)
    detail::fail("the option 'forward' does not go with a step function, which calls the model itself");
  return detail::make_engine(model.world(), detail::evaluation_step(model, options), std::move(step));
}

}  // namespace lockstep
