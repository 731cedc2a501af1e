#include <lockstep/engine/supervised.h>

#include <ATen/ops/cat.h>
#include <ATen/ops/full.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>

#include <lockstep/core/autocast.h>
#include <lockstep/distributed/step/step.h>
#include <lockstep/engine/forward_pass.h>
#include <lockstep/engine/packing_trial.h>
#include <lockstep/torch_internals/loss_terms.h>

namespace lockstep::detail {

/// For a loss that divides by several counts, or by none, and so cannot be weighted after backward.
struct ShareCounts {
  /// How many numbers there are: those that `count` gives, and then the rows.
  int64_t size;
  std::function<std::vector<at::Tensor>()> count;

  // Set by `add_up_counts`: their sums over the step, and its rows over the share's.
  at::Tensor totals = {};
  at::Tensor scale = {};
};

namespace {

/// Whether a step's loss is put together from several: of ranks, pieces or accumulated batches.
bool divides_batches(const SupervisedStep& step, const Division& division) {
  return step.accumulates() || division.has_several_pieces();
}

/// How much a piece's loss counts that a program has given without a weight, if its autograd graph shows that:
/// LibTorch's mean cross entropy counts by what it has divided by. It throws for a sum or a sum over a count, which are
/// no means over the rows.
std::optional<Weight> weight_of_bare_loss(const at::Tensor& loss) {
  if (!loss.defined() || !loss.requires_grad()) return std::nullopt;
  if (const SummedTerm term = find_summed_term(loss); term != SummedTerm::None) {
    fail("the loss has a term that is ", term == SummedTerm::Sum ? "a sum" : "a sum divided by a tensor",
         ", and comes without a weight, so it would depend on how a batch is divided among ranks, pieces or ",
         "accumulated batches. Return a mean and what it is the mean of, as WeightedLoss(sum / count, count). To ",
         "count it by rows all the same, give those as its weight");
  }
  if (at::Tensor count = targets_counted_by(loss); count.defined()) return count;
  return std::nullopt;
}

/// The result of the step function, or nothing if the model is skipped. The loss has its weight.
StepResult run_step(ForwardPass& forward, const MicroBatch<StepResult>& batch, size_t round, bool is_divided) {
  StepResult result;
  forward.run(round, batch.rows, batch.has_tensors, [&] { result = batch.run(); });
  if (!result.loss || result.loss->weight) return result;
  if (is_divided) result.loss->weight = weight_of_bare_loss(result.loss->mean);
  if (result.loss->weight) return result;
  if (!is_divided || !batch.packed || !result.loss->mean.defined()) {
    result.loss->weight = batch.rows;
    return result;
  }
  result.loss.reset();
  result.detail_loss_refusal =
      "the loss of a packed batch comes without a weight, and its one row says nothing of how much it counts. Return a "
      "mean and what it is the mean of, as WeightedLoss(mean, count) or as the model's output 'loss_weight'";
  if (c10::GradMode::is_enabled()) fail(result.detail_loss_refusal);  // An evaluator's loss may never be read.
  return result;
}

/// It takes the predictions out of `result`, so that their graph can be freed during backward.
SupervisedOutput output_of(StepResult& result, const MicroBatch<StepResult>& part, const ForwardPass& forward) {
  const at::Tensor predictions = std::exchange(result.predictions, {});
  if (part.rows == 0) return {};
  SupervisedOutput output{forward.as_prediction(predictions), result.targets};
  output.detail_loss_refusal = result.detail_loss_refusal;
  output.detail_is_packed = part.packed.has_value();
  if (result.loss && result.loss->mean.defined())
    output.own_loss.emplace(result.loss->mean.detach(), *result.loss->weight);
  return output;
}

/// The only output, or the one named "logits", or the only one that is more than a single number.
at::Tensor predictions_in(const ExportedModel::Result& result, bool are_needed) {
  if (result.outputs.is_tensor() && (are_needed || !result.loss.defined())) return result.outputs;
  if (result.outputs.contains("logits")) return result.outputs["logits"];
  std::vector<std::string> names;
  at::Tensor found;
  for (const auto& [name, output] : result.outputs.leaves()) {
    if (output.dim() == 0) continue;
    names.push_back(quote(name));
    found = output;
  }
  if (names.size() == 1) return found;
  if (!are_needed) return {};
  fail("the model's outputs with rows are [", join(names),
       "], so a step function has to say which are the predictions");
}

/// Without `loss`, the model's own counts.
StepResult result_of(const ExportedModel::Result& called, const Batch& batch, const LossFunction& loss, bool training) {
  StepResult result{.targets = batch.targets};
  if (loss || !training) result.predictions = predictions_in(called, /*are_needed=*/loss || !called.loss.defined());
  if (loss) {
    result.loss = loss(result.predictions, batch.targets);
  } else if (called.loss.defined()) {
    result.loss.emplace(called.loss);
    if (called.loss_weight.defined()) {
      result.loss->weight = called.loss_weight;
    } else if (!batch.packing) {
      result.loss->weight = batch.sample_count();
    }
  }
  return result;
}

/// For an exported model whose loss needs the counts of the whole step. While a batch `waits` for the step's last, the
/// data may use its memory again.
MicroBatch<StepResult> counted_part(const ExportedModel& model, Batch batch, at::Device device, bool training,
                                    bool waits) {
  MicroBatch<StepResult> part{batch.sample_count(), has_tensor(batch)};
  if (waits) for_each_tensor(batch, [](at::Tensor& tensor) { tensor = tensor.clone(); });
  if (batch.packing) part.packed = batch;
  for_each_tensor(batch, [&](at::Tensor& tensor) { tensor = upload(tensor, device); });
  const TensorTree arguments = model.detail_with_targets(batch.arguments(), batch.targets);
  part.counts = std::make_shared<ShareCounts>(model.detail_count_size(training),
                                              [model, arguments] { return model.detail_counts(arguments); });
  part.run = [model, arguments, batch = std::move(batch), counts = part.counts, training] {
    StepResult result =
        result_of(model.detail_run_share(arguments, counts->totals, counts->scale), batch, nullptr, training);
    result.loss->weight = batch.sample_count();
    return result;
  };
  return part;
}

bool needs_counts(const StepBatch& batch) {
  return batch.parts.front().counts != nullptr;
}

at::Tensor counts_of(const MicroBatch<StepResult>& part, at::Device device, Precision precision) {
  const auto doubles = at::device(device).dtype(at::kDouble);
  if (part.rows == 0) return at::zeros({part.counts->size}, doubles);
  std::optional<Autocast> autocast;
  if (precision != Precision::Float32) autocast.emplace(device, precision);
  std::vector<at::Tensor> counts = part.counts->count();
  autocast.reset();
  counts.push_back(at::full({1}, part.rows, doubles));
  return at::cat(counts);
}

/// Over all of a step's batches on all ranks. A collective, which does not wait for a GPU.
void add_up_counts(const World& world, std::span<const StepBatch> batches, Precision precision) {
  std::vector<at::Tensor> own;
  for (const StepBatch& batch : batches) {
    for (const MicroBatch<StepResult>& part : batch.parts) own.push_back(counts_of(part, world.device(), precision));
  }
  const at::Tensor totals =
      batches.front().division->sum(world.labelled("the counts of the model's loss"), at::stack(own));
  for (const StepBatch& batch : batches) {
    for (const MicroBatch<StepResult>& part : batch.parts) {
      part.counts->totals = totals;
      part.counts->scale = totals[-1].div(std::max<int64_t>(part.rows, 1));
    }
  }
}

Identity identity_of(const TrainerOptions& options) {
  Identity identity;
  identity.set("accumulation_steps", concat(options.accumulation_steps));
  identity.set("max_grad_norm", options.max_grad_norm ? rounded_text(*options.max_grad_norm) : "none");
  identity.set("precision", to_string(options.precision));
  if (const GradScalerOptions& scaler = options.scaler; options.precision == Precision::Float16) {
    identity.set("scaler", concat("from ", scaler.initial_scale, ", times ", scaler.growth_factor, " every ",
                                  scaler.growth_interval, " steps, or times ", scaler.backoff_factor));
  }
  return identity;
}

class TrainingStep final : public SupervisedStep {
 public:
  TrainingStep(DataParallelBase model, Optimizer& optimizer, std::shared_ptr<void> owner, TrainerOptions options)
      : model_(std::move(model)),
        optimizer_(optimizer),
        owner_(std::move(owner)),
        options_(std::move(options)),
        forward_(model_, options_.precision) {
    if (options_.accumulation_steps < 1)
      fail("accumulation_steps must be 1 or more, not ", options_.accumulation_steps);
    if (!(options_.max_grad_norm.value_or(1) > 0))
      fail("max_grad_norm must be more than 0, not ", options_.max_grad_norm.value_or(1));
    if (auto* adapter = dynamic_cast<TorchOptimizer*>(&optimizer); adapter && adapter->evaluates_repeatedly()) {
      if (options_.precision == Precision::Float16) {
        fail("LBFGS does not go with Float16, whose GradScaler skips evaluations. Use BFloat16 or Float32");
      }
      line_searcher_ = adapter;
    }
    if (options_.precision == Precision::Float16) scaler_.emplace(model_, options_.scaler);
  }

  void attach_to(EngineBase& trainer) override {
    trainer.set_uneven_data(UnevenData::EmptyBatches);
    trainer.set_optimizer(optimizer_);
    trainer.identity().add(identity_of(options_));
    trainer.track("model", model_);
    trainer.track("optimizer", optimizer_);
    if (scaler_) trainer.track("scaler", *scaler_);
    trainer.hooks().is_mid_step = [this] { return model_.is_accumulating() || has_waiting_batches(); };
    trainer.on(Event::Started, "supervised_trainer", [this] { start(); });
    trainer.hooks().before_run.emplace_back(
        [this](EngineBase& engine) { forward_.expect(engine.detail_division(), engine.detail_share_sizes()); });
    trainer.on(Event::EpochCompleted | Event::Terminate, "supervised_trainer",
               [this](EngineBase& engine) { finish(engine); });
    trainer.on(Event::Interrupt, "supervised_trainer", [this] { model_.await_parameters(); });
    trainer.detail_division()->attach_to(trainer, model_);
  }

  [[nodiscard]] bool accumulates() const override { return options_.accumulation_steps > 1; }
  [[nodiscard]] bool keeps_predictions() const override { return options_.keeps_predictions; }

  SupervisedOutput run(EngineBase& engine, const StepBatch& batch) override {
    const State& state = engine.state();
    const bool last = state.iteration_in_epoch % options_.accumulation_steps == 0 ||
                      state.iteration_in_epoch == state.epoch_length || state.iteration == state.max_iterations;
    if (line_searcher_ != nullptr || needs_counts(batch)) step_batches_.push_back(batch);
    SupervisedOutput output;
    if (!needs_counts(batch)) {
      output = add_batch(batch, last);
    } else if (last) {
      output = add_waiting_batches();
    }
    if (last) apply_gradients(engine);
    output.loss = state.detail_latest_loss;
    for (SupervisedOutput& piece : output.pieces) piece.loss = output.loss;
    return output;
  }

 private:
  void start() {
    model_.zero_grad();
    step_batches_.clear();
  }

  /// Applies what has been accumulated when an epoch or the run ends sooner than could be known.
  void finish(EngineBase& engine) {
    if (has_waiting_batches()) {
      add_waiting_batches();
      apply_gradients(engine);
    } else if (model_.is_accumulating()) {
      model_.backward({}, 0);
      apply_gradients(engine);
    }
    model_.await_parameters();  // What follows may be torch::save, which reads their memory itself.
  }

  [[nodiscard]] bool has_waiting_batches() const { return !step_batches_.empty() && needs_counts(step_batches_[0]); }

  void ensure_training() {
    // A model that is already training may have parts in evaluation mode on purpose.
    if (!model_.detail_module().is_training()) model_.train();
  }

  /// A whole step, whose counts are known only now. The output is the last batch's, with the losses of all.
  SupervisedOutput add_waiting_batches() {
    ensure_training();
    add_up_counts(model_.world(), step_batches_, options_.precision);
    std::vector<SupervisedOutput> outputs;
    std::vector<SupervisedOutput> pieces;
    for (const StepBatch& batch : step_batches_) {
      outputs.push_back(add_batch(batch, /*last=*/&batch == &step_batches_.back()));
      std::ranges::move(outputs.back().pieces, std::back_inserter(pieces));
    }
    outputs.back().own_loss = joined_loss(outputs);
    outputs.back().pieces = std::move(pieces);
    return std::move(outputs.back());
  }

  SupervisedOutput add_batch(const StepBatch& batch, bool last) {
    ensure_training();
    return batch.division->run(
        batch.rounds, [&](size_t round, bool ends_batch) { return add_part(batch, round, last && ends_batch); },
        [&] {
          if (last) model_.backward({}, 0);
        });
  }

  SupervisedOutput add_part(const StepBatch& batch, size_t round, bool last) {
    const MicroBatch<StepResult>& part = batch.parts[round];
    packing_trial_.check(part);
    StepResult result = run_step(forward_, part, round, divides_batches(*this, *batch.division));
    if (part.rows > 0 && !result.loss) fail("a trainer's step function must return a loss");
    if (!options_.keeps_predictions) result.predictions.reset();
    SupervisedOutput output = output_of(result, part, forward_);
    const WeightedLoss loss = result.loss.value_or(WeightedLoss({}, 0));
    last ? model_.backward(loss.mean, *loss.weight) : model_.accumulate(loss.mean, *loss.weight);
    return output;
  }

  void clip() {
    if (options_.max_grad_norm) model_.clip_grad_norm(*options_.max_grad_norm);
  }

  void evaluate_again() {
    for (const auto& batch : step_batches_) add_batch(batch, /*last=*/&batch == &step_batches_.back());
    clip();
  }

  void apply_gradients(EngineBase& engine) {
    clip();
    note_loss(engine.state().detail_latest_loss);
    line_searcher_ != nullptr ? line_searcher_->step([this] { evaluate_again(); }) : optimizer_.step();
    step_batches_.clear();
    engine.fire(kOptimizerStepped);
    model_.zero_grad();
  }

  /// A step without weight has no loss, so it keeps the one before.
  void note_loss(at::Tensor& latest) const {
    const DeviceScalar& has_weight = model_.detail_step()->scale().has_weight();
    if (has_weight.is(0)) return;
    const at::Tensor loss = model_.loss();
    if (has_weight.is_known()) {
      latest = loss;
    } else {
      latest = loss.where(has_weight.tensor(loss.device(), at::kBool), latest.defined() ? latest : loss.new_zeros({}));
    }
  }

  DataParallelBase model_;
  Optimizer& optimizer_;
  std::shared_ptr<void> owner_;
  TrainerOptions options_;
  ForwardPass forward_;
  PackingTrial packing_trial_{model_, options_.precision};
  std::optional<GradScaler> scaler_;
  TorchOptimizer* line_searcher_ = nullptr;  ///< The optimizer, if it needs `step_batches_` evaluated again.
  std::vector<StepBatch> step_batches_;      ///< For that, or while they wait for the step's counts.
};

class EvaluationStep final : public SupervisedStep {
 public:
  EvaluationStep(DataParallelBase model, Precision precision, bool keeps_predictions)
      : model_(std::move(model)),
        precision_(precision),
        keeps_predictions_(keeps_predictions),
        forward_(model_, precision) {}

  [[nodiscard]] bool keeps_predictions() const override { return keeps_predictions_; }

  void attach_to(EngineBase& evaluator) override {
    evaluator.set_uneven_data(UnevenData::EmptyBatches);
    evaluator.repeat_runs();
    evaluator.hooks().before_run.emplace_back(
        [this](EngineBase& engine) { forward_.expect(engine.detail_division(), engine.detail_share_sizes()); });
    evaluator.identity().set("precision", to_string(precision_));
    // A run that goes on after an interrupt fires no Started, so the first fetch is what switches the mode.
    evaluator.on(Event::GetBatchStarted, "supervised_evaluator", [this] {
      if (!modes_.empty()) return;
      modes_ = model_.detail_module().modes();
      model_.eval();
    });
    evaluator.on(Event::Completed | Event::Interrupt | Event::ExceptionRaised, "supervised_evaluator", [this] {
      if (!modes_.empty()) model_.detail_module().set_modes(std::exchange(modes_, ""));
    });
  }

  SupervisedOutput run(EngineBase& /*engine*/, const StepBatch& batch) override {
    const c10::NoGradGuard no_grad;
    if (needs_counts(batch)) add_up_counts(model_.world(), {&batch, 1}, precision_);
    const auto evaluate = [&](size_t round, bool /*ends_batch*/) {
      const MicroBatch<StepResult>& part = batch.parts[round];
      packing_trial_.check(part);
      StepResult result = run_step(forward_, part, round, divides_batches(*this, *batch.division));
      if (!keeps_predictions_) result.predictions.reset();
      return output_of(result, part, forward_);
    };
    return batch.division->run(batch.rounds, evaluate, [] {});
  }

 private:
  DataParallelBase model_;
  Precision precision_;
  bool keeps_predictions_;
  ForwardPass forward_;
  PackingTrial packing_trial_{model_, precision_};
  std::string modes_;  ///< Those to go back to, during a run.
};

}  // namespace

std::optional<WeightedLoss> joined_loss(const std::vector<SupervisedOutput>& outputs) {
  std::vector<at::Tensor> means;
  std::vector<at::Tensor> weights;
  for (const SupervisedOutput& output : outputs) {
    if (!output.own_loss) continue;
    means.push_back(output.own_loss->mean.reshape({}));
    weights.push_back(output.own_loss->weight.value_or(0).tensor(means.back().device()));
  }
  if (means.empty()) return std::nullopt;
  const at::Tensor each = at::stack(weights);
  const at::Tensor total = each.sum();
  // A mean of none is NaN, and counts for nothing.
  const at::Tensor mean = at::stack(means).mul(each.div(total)).masked_fill(each.eq(0), 0).sum();
  return WeightedLoss(mean.to(means.front().scalar_type()), total);
}

std::shared_ptr<SupervisedStep> training_step(const DataParallelBase& model, Optimizer& optimizer,
                                              std::shared_ptr<void> owner, const TrainerOptions& options) {
  return std::make_shared<TrainingStep>(model, optimizer, std::move(owner), options);
}

std::shared_ptr<SupervisedStep> evaluation_step(const DataParallelBase& model, Precision precision,
                                                bool keeps_predictions) {
  return std::make_shared<EvaluationStep>(model, precision, keeps_predictions);
}

SupervisedEngine make_batch_engine(const DataParallelBase& model, const std::shared_ptr<SupervisedStep>& step,
                                   ModelCall call, LossFunction loss, bool training) {
  // A language model's logits are large, and a trainer has no use for them beside the model's own loss.
  if (!loss && call.exported && call.exported->returns_loss() && (training || !step->keeps_predictions()))
    call = call_of_exported(call.exported->only_loss());

  // Whether batches are divided depends on each run's loader too.
  const auto divides_own_loss = [step, is_own = !loss && call.exported](const Division& division) {
    return is_own && divides_batches(*step, division);
  };
  const std::string refusal = !loss && call.exported ? call.exported->detail_loss_refusal(training) : "";
  const auto check_loss = [=](const Division& division) {
    // An evaluator's loss may never be read.
    if (training && !refusal.empty() && divides_own_loss(division)) fail(refusal);
  };

  // A MicroBatch refers to its function.
  using Function = std::function<StepResult(const Batch&)>;
  const auto plain = std::make_shared<const Function>(
      [run = std::move(call.run), loss = std::move(loss), training](const Batch& batch) {
        return result_of(run(batch), batch, loss, training);
      });
  const auto without_loss = std::make_shared<const Function>([plain, refusal](const Batch& batch) {
    const StepResult result = (*plain)(batch);
    return StepResult{result.predictions, result.targets, std::nullopt, refusal};
  });
  const auto part_of = [=, exported = call.exported, device = model.world().device()](const Batch& batch,
                                                                                      const Division& division) {
    if (!divides_own_loss(division)) return micro_batch<StepResult>(batch, *plain, device);
    check_loss(division);
    if (exported->detail_count_size(training) == 0)
      return micro_batch<StepResult>(batch, refusal.empty() ? *plain : *without_loss, device);
    MicroBatch<StepResult> part = counted_part(*exported, batch, device, training, /*waits=*/step->accumulates());
    if (part.packed) part.run_on = *plain;
    return part;
  };
  SupervisedEngine engine = make_engine_of_parts<Batch>(model.world(), step, part_of);
  check_loss(*engine.detail_division());
  if (call.exported) {
    // A short last batch would otherwise fail only at the end of an epoch.
    engine.hooks().before_run.emplace_back([model, exported = *call.exported, training](EngineBase& running) {
      for (const int64_t rows : running.detail_share_sizes()) {
        if (rows > 0 || model.holds_collectives()) exported.detail_check_rows(rows, training);
      }
    });
  }
  return engine;
}

}  // namespace lockstep::detail
