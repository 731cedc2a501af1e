#pragma once

#include <string>
#include <vector>

#include <lockstep/engine/data/data_loader.h>
#include <lockstep/engine/forward_pass.h>
#include <lockstep/engine/micro_batch.h>
#include <lockstep/engine/model_call.h>
#include <lockstep/engine/packing_trial.h>

namespace lockstep {

struct PredictOptions {
  Precision precision = Precision::Float32;
};

namespace detail {

/// While it lives, the model is in evaluation mode. Making it is a collective, as are `add` and `end_batch`.
class Predictor {
 public:
  Predictor(DataParallelBase model, const LoaderBase& loader, Precision precision);
  Predictor(const Predictor&) = delete;
  Predictor& operator=(const Predictor&) = delete;
  ~Predictor();

  /// Each of this rank's pieces, and then the batch that they are of.
  void add(const MicroBatch<TensorTree>& batch);
  void end_batch(const AnyPieces& pieces);

  [[nodiscard]] TensorTree finish(int64_t samples);

 private:
  void take_piece(const std::string& bytes);

  DataParallelBase model_;
  ForwardPass forward_;
  PackingTrial packing_trial_;
  std::string modes_;
  std::vector<std::string> own_pieces_;  ///< Of the present batch, encoded.
  std::vector<int64_t> order_;           ///< The sample of each row so far, unless they come in order.
  int64_t rows_ = 0;
  std::vector<std::string> names_;
  std::vector<std::vector<at::Tensor>> pieces_;
};

}  // namespace detail

/// What `function` returns for every sample of the loader's dataset: on the CPU of every rank, in the dataset's order
/// whatever the loader's options. It runs in evaluation mode and without gradients. A collective.
///
/// `function` takes a batch on the rank's device, and returns one tensor or a TensorTree, with a row for each sample.
/// Single numbers, such as a loss, are left out. The result's fields have the paths of the others as their names.
template <class AnyBatch, std::invocable<AnyBatch&> Function>
TensorTree predict(const DataParallelBase& model, const DataLoader<AnyBatch>& loader, Function function,
                   const PredictOptions& options = {}) {
  detail::Predictor predictor(model, loader, options.precision);
  for (const Pieces<AnyBatch>& pieces : loader.detail_in_order().in_pieces().pass(0)) {
    pieces.for_each([&](AnyBatch& batch) {
      predictor.add(detail::micro_batch<TensorTree>(std::move(batch), function, model.world().device()));
    });
    predictor.end_batch(pieces);
  }
  return predictor.finish(loader.detail_samples());
}

/// The model's own outputs. It is called as by a supervised engine.
template <class Module, class AnyBatch>
TensorTree predict(const DataParallel<Module>& model, const DataLoader<AnyBatch>& loader,
                   const PredictOptions& options = {}) {
  const detail::ModelCall call = detail::call_of(model);
  return predict(
      model, loader, [&](AnyBatch& batch) { return call.run(detail::converted_to<Batch>(batch)).outputs; }, options);
}

}  // namespace lockstep
