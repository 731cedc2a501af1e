#pragma once

// How the supervised engines and `predict` call a model on a Batch, unless they are told how.

#include <functional>
#include <optional>
#include <utility>
#include <vector>

#include <lockstep/distributed/data_parallel.h>
#include <lockstep/engine/data/batch.h>
#include <lockstep/models/exported_model.h>

namespace lockstep {

/// Turns a batch's inputs into predictions.
using Forward = std::function<at::Tensor(const at::Tensor& inputs)>;

namespace detail {

struct ModelCall {
  std::function<ExportedModel::Result(const Batch&)> run;

  /// The model, if `run` calls an exported one.
  std::optional<ExportedModel> exported = {};
};

ModelCall call_through(Forward forward);

/// A model that returns its own loss also gets the targets.
ModelCall call_of_exported(const ExportedModel& model);
ModelCall call_of(const DataParallel<ExportedModel>& model);

/// The batch's arguments, which must be tensors without names: C++ does not know those of a function's parameters.
std::vector<at::Tensor> positional_arguments(const Batch& batch);
[[noreturn]] void fail_on_argument_count(size_t count);

template <size_t>
using TensorAt = const at::Tensor&;

template <class Module, size_t... Places>
concept TakesTensors = requires(const DataParallel<Module>& model, TensorAt<Places>... tensors) {
  &std::remove_reference_t<decltype(model.module())>::forward;  // A template might not compile for another count.
  { model->forward(tensors...) } -> std::convertible_to<TensorTree>;
};

template <class Module>
concept IsScript =
    requires(const DataParallel<Module>& model, at::Tensor inputs) { model->forward({inputs}).toTensor(); };

template <class Module>
concept TakesOneTensor = requires(const DataParallel<Module>& model, at::Tensor inputs) {
  { model->forward(inputs) } -> std::convertible_to<at::Tensor>;
};

template <class Module>
TensorTree call_by_position(const DataParallel<Module>& model, const std::vector<at::Tensor>& x) {
  if constexpr (IsScript<Module>) {
    return model->forward({x.begin(), x.end()}).toTensor();
  } else {
    if constexpr (TakesTensors<Module, 0>) {
      if (x.size() == 1) return model(x[0]);
    } else if constexpr (TakesOneTensor<Module>) {
      if (x.size() == 1) return [&]() -> at::Tensor { return model(x[0]); }();
    }
    if constexpr (TakesTensors<Module, 0, 1>) {
      if (x.size() == 2) return model(x[0], x[1]);
    }
    if constexpr (TakesTensors<Module, 0, 1, 2>) {
      if (x.size() == 3) return model(x[0], x[1], x[2]);
    }
    if constexpr (TakesTensors<Module, 0, 1, 2, 3>) {
      if (x.size() == 4) return model(x[0], x[1], x[2], x[3]);
    }
    fail_on_argument_count(x.size());
  }
}

template <class Module>
ModelCall call_of(const DataParallel<Module>& model) {
  if constexpr (!(IsScript<Module> || TakesOneTensor<Module> || TakesTensors<Module, 0> || TakesTensors<Module, 0, 1> ||
                  TakesTensors<Module, 0, 1, 2> || TakesTensors<Module, 0, 1, 2, 3>)) {
    fail("the model's forward does not take and return tensors, so the option 'forward' or a step function has to say ",
         "how to call it");
  }
  return {[model](const Batch& batch) {
    return ExportedModel::Result{call_by_position(model, positional_arguments(batch))};
  }};
}

template <class Module>
ModelCall call_of(const DataParallel<Module>& model, Forward custom) {
  return custom ? call_through(std::move(custom)) : call_of(model);
}

}  // namespace detail
}  // namespace lockstep
