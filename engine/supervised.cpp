#include <lockstep/engine/supervised.h>

#include <c10/core/GradMode.h>

#include <lockstep/distributed/step/reducer.h>
#include <lockstep/engine/autocast.h>

namespace lockstep::detail {
namespace {

bool runs_model(const DataParallelBase& model, const Batch& batch) {
  if (batch.sample_count() > 0 || !model.holds_collectives()) return batch.sample_count() > 0;
  if (!batch.inputs.defined()) {
    fail(
        "this rank's data has ended, but its model holds collectives and must run on every batch. Use a DataLoader, or "
        "supply batches of no rows");
  }
  return true;
}

/// Runs `work` under autocast. Float32 leaves the caller's own as it is.
template <class Work>
auto in_precision(const DataParallelBase& model, Precision precision, const Work& work) {
  std::optional<Autocast> autocast;
  if (precision != Precision::Float32) autocast.emplace(model.world().device(), precision);
  return work();
}

SupervisedOutput output_of(const Batch& batch, const at::Tensor& predictions, Precision precision) {
  if (batch.sample_count() == 0) return {};
  const bool widens = precision != Precision::Float32 && at::isReducedFloatingType(predictions.scalar_type());
  return {widens ? predictions.detach().to(at::kFloat) : predictions.detach(), batch.targets};
}

class TrainingStep {
 public:
  TrainingStep(DataParallelBase model, Optimizer& optimizer, std::shared_ptr<void> owner, LossFunction loss,
               TrainerOptions options)
      : model_(std::move(model)),
        optimizer_(optimizer),
        owner_(std::move(owner)),
        loss_(std::move(loss)),
        options_(std::move(options)) {
    if (options_.accumulation_steps < 1)
      fail("accumulation_steps must be 1 or more, not ", options_.accumulation_steps);
    if (!(options_.max_grad_norm.value_or(1) > 0))
      fail("max_grad_norm must be more than 0, not ", options_.max_grad_norm.value_or(1));
    if (!loss_) fail("supervised_trainer needs a loss function");
    if (auto* adapter = dynamic_cast<TorchOptimizer*>(&optimizer); adapter && adapter->evaluates_repeatedly()) {
      if (options_.precision == Precision::Float16) {
        fail("LBFGS does not go with Float16, whose GradScaler skips evaluations. Use BFloat16 or Float32");
      }
      line_searcher_ = adapter;
    }
    if (options_.precision == Precision::Float16) scaler_.emplace(model_, options_.scaler);
  }

  DataParallelBase& model() { return model_; }
  std::optional<GradScaler>& scaler() { return scaler_; }

  void start() {
    model_.zero_grad();
    latest_loss_.reset();
    step_batches_.clear();
  }

  SupervisedOutput run(SupervisedEngine& engine, const Batch& batch) {
    // A model that is already training may have parts in evaluation mode on purpose.
    if (!model_.detail_module().is_training()) model_.train();
    const State& state = engine.state();
    const bool last = state.iteration_in_epoch % options_.accumulation_steps == 0 ||
                      state.iteration_in_epoch == state.epoch_length || state.iteration == state.max_iterations;
    if (line_searcher_ != nullptr) step_batches_.push_back(batch);
    SupervisedOutput output = add_batch(batch, last);
    if (last) apply_gradients(engine);
    output.loss = latest_loss_;
    return output;
  }

  /// Applies what has been accumulated when an epoch or the run ends sooner than could be known.
  void finish(SupervisedEngine& engine) {
    if (!model_.is_accumulating()) return;
    model_.backward({}, 0);
    apply_gradients(engine);
  }

 private:
  struct Forwarded {
    at::Tensor predictions;
    at::Tensor mean_loss;
    Weight weight = 0;
  };

  [[nodiscard]] Forwarded forward(const Batch& batch) const try {
    return in_precision(model_, options_.precision, [&] {
      const at::Tensor predictions = options_.forward(batch.inputs);
      const WeightedLoss loss = loss_(predictions, batch.targets);
      return Forwarded{predictions, loss.mean, loss.weight.value_or(batch.sample_count())};
    });
  } catch (c10::Error& error) {
    add_ways_out(error, model_.world());
    throw;
  }

  SupervisedOutput add_batch(const Batch& batch, bool last) {
    SupervisedOutput output;
    Forwarded forwarded;
    if (runs_model(model_, batch)) {
      const Span span(SpanKind::Compute, "forward");
      const Batch local = batch.to(model_.world().device());
      forwarded = forward(local);
      output = output_of(local, std::exchange(forwarded.predictions, {}), options_.precision);
    }
    last ? model_.backward(forwarded.mean_loss, forwarded.weight)
         : model_.accumulate(forwarded.mean_loss, forwarded.weight);
    return output;
  }

  void clip() {
    if (options_.max_grad_norm) model_.clip_grad_norm(*options_.max_grad_norm);
  }

  void evaluate_again() {
    for (const Batch& batch : step_batches_) add_batch(batch, /*last=*/&batch == &step_batches_.back());
    clip();
  }

  void apply_gradients(SupervisedEngine& engine) {
    clip();
    note_loss();
    line_searcher_ != nullptr ? line_searcher_->step([this] { evaluate_again(); }) : optimizer_.step();
    step_batches_.clear();
    engine.fire(kOptimizerStepped);
    model_.zero_grad();
  }

  /// A step without weight has no loss, so it keeps the one before.
  void note_loss() {
    const DeviceScalar& has_weight = model_.detail_reducer()->scale().has_weight();
    if (has_weight.is(0)) return;
    const at::Tensor loss = model_.loss();
    if (has_weight.is_known()) {
      latest_loss_ = loss;
    } else {
      latest_loss_ = loss.where(has_weight.tensor(loss.device(), at::kBool),
                                latest_loss_.defined() ? latest_loss_ : loss.new_zeros({}));
    }
  }

  DataParallelBase model_;
  Optimizer& optimizer_;
  std::shared_ptr<void> owner_;
  LossFunction loss_;
  TrainerOptions options_;
  std::optional<GradScaler> scaler_;
  at::Tensor latest_loss_;
  TorchOptimizer* line_searcher_ = nullptr;  ///< The optimizer, if it needs `step_batches_` evaluated again.
  std::vector<Batch> step_batches_;
};

}  // namespace

SupervisedEngine make_trainer(const DataParallelBase& model, Optimizer& optimizer, std::shared_ptr<void> owner,
                              LossFunction loss, TrainerOptions options) {
  const auto step =
      std::make_shared<TrainingStep>(model, optimizer, std::move(owner), std::move(loss), std::move(options));
  SupervisedEngine trainer(model.world(),
                           [step](SupervisedEngine& engine, const Batch& batch) { return step->run(engine, batch); });
  trainer.set_uneven_data(UnevenData::EmptyBatches);
  trainer.set_optimizer(optimizer);
  trainer.track("model", step->model());
  trainer.track("optimizer", optimizer);
  if (auto& scaler = step->scaler()) trainer.track("scaler", *scaler);
  trainer.hooks().is_mid_step = [step] { return step->model().is_accumulating(); };

  trainer.on(Event::Started, "supervised_trainer", [step] { step->start(); });
  trainer.on(Event::EpochCompleted | Event::Terminate, "supervised_trainer",
             [step](SupervisedEngine& engine) { step->finish(engine); });
  return trainer;
}

SupervisedEngine make_evaluator(const DataParallelBase& model, EvaluatorOptions options) {
  SupervisedEngine evaluator(model.world(), [model, options = std::move(options)](const Batch& batch) {
    if (!runs_model(model, batch)) return SupervisedOutput();
    const c10::NoGradGuard no_grad;
    const Span span(SpanKind::Compute, "forward");
    const Batch local = batch.to(model.world().device());
    return output_of(local, in_precision(model, options.precision, [&] { return options.forward(local.inputs); }),
                     options.precision);
  });
  evaluator.set_uneven_data(UnevenData::EmptyBatches);
  evaluator.repeat_runs();

  // A run that goes on after an interrupt fires no Started, so the first fetch is what switches the mode.
  const auto modes = std::make_shared<std::string>();
  evaluator.on(Event::GetBatchStarted, "supervised_evaluator", [replica = model, modes]() mutable {
    if (!modes->empty()) return;
    *modes = replica.detail_module().modes();
    replica.eval();
  });
  evaluator.on(Event::Completed | Event::Interrupt | Event::ExceptionRaised, "supervised_evaluator", [model, modes] {
    if (!modes->empty()) model.detail_module().set_modes(std::exchange(*modes, ""));
  });
  return evaluator;
}

}  // namespace lockstep::detail
