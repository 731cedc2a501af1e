#include <lockstep/engine/model_call.h>

namespace lockstep::detail {

ModelCall call_through(Forward forward) {
  return {[forward = std::move(forward)](const Batch& batch) {
    if (!batch.fields.empty())
      fail("the option 'forward' would not get the batch's fields. Give a step function instead");
    return ExportedModel::Result{forward(batch.inputs)};
  }};
}

ModelCall call_of_exported(const ExportedModel& model) {
  return {
      [model](const Batch& batch) { return model.run(model.detail_with_targets(batch.arguments(), batch.targets)); },
      model};
}

ModelCall call_of(const DataParallel<ExportedModel>& model) {
  return call_of_exported(model.module());
}

std::vector<at::Tensor> positional_arguments(const Batch& batch) {
  std::vector<at::Tensor> tensors;
  if (batch.inputs.defined()) tensors.push_back(batch.inputs);
  for (size_t place = 0; place < batch.fields.size(); ++place) {
    if (const std::string name = batch.fields.name(place); !name.empty()) {
      fail("the batch has the field ", quote(name),
           ", but a C++ model takes its inputs by position. Leave out the names, or give a step function");
    }
    tensors.push_back(batch.fields[place].tensor());
  }
  return tensors;
}

void fail_on_argument_count(size_t count) {
  fail("the model's forward does not take the batch's ", count, count == 1 ? " tensor" : " tensors",
       ", so the option 'forward' or a step function has to say how to call it");
}

}  // namespace lockstep::detail
